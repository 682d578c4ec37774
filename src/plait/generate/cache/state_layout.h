#pragma once

// How the state that blocks keep for a sequence is laid out in one pool of equal pages.

#include <cstdint>
#include <span>
#include <vector>

#include "plait/core/function_ref.h"
#include "plait/generate/cache/context_regimes.h"

namespace plait {

enum class StateKind : uint8_t {
  tokens,  // A page for each `page_tokens` tokens of the sequence.
  source,  // A page for each `page_tokens` tokens of the encoder's input.
  slot,    // One page whatever the length: a recurrent state.
};

/// Blocks whose state shares pages, and so is kept and freed together.
struct StateGroup {
  StateKind kind = StateKind::tokens;
  int64_t window = 0;  // If not 0, a token reads only this many tokens, its own included.

  bool operator==(const StateGroup&) const = default;
};

/// The state that one block needs.
struct StateSpec {
  StateGroup group;
  int64_t bytes = 0;  // In each page.

  bool operator==(const StateSpec&) const = default;
};

/// Where one block's state is: at `offset` in each page of its group.
struct StatePlace {
  int32_t group = 0;
  int64_t offset = 0;
};

struct StateLayout {
  int64_t page_tokens = 0;
  int64_t step_tokens = 0;  // The most that a sequence grows in one step.
  int64_t page_bytes = 0;
  std::vector<StateGroup> groups;
  ContextRegimes regimes{};

  /// Sets `groups` and `page_bytes`, and returns each block's place. Blocks of one kind and window are spread over
  /// several groups if that wastes less of each page. All ranks must group alike, so `largest` gives the most that any
  /// rank needs for the bytes that this one does.
  std::vector<StatePlace> place(std::span<const StateSpec> specs, FunctionRef<int64_t(int64_t)> largest);

  int64_t count(StateKind kind) const;

  /// The first of a group's pages that a sequence needs in order to go on from `length` tokens. A slot counts as the
  /// page of the last token.
  int64_t first_needed(const StateGroup& group, int64_t length) const;

  /// The most pages that a sequence must hold at once as it grows from `first` tokens to `length`.
  int64_t most_pages(int64_t length, int64_t first = 0) const;
  int64_t source_pages(int64_t length) const;
  /// The pages in windows and slots that let a later request resume from one point of a sequence.
  int64_t resume_pages() const;
};

}  // namespace plait
