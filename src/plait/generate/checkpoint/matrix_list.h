#pragma once

#include <vector>

#include "plait/generate/checkpoint/format_choice.h"
#include "plait/generate/checkpoint/joined_matrix.h"

namespace plait {

struct ListedMatrix {
  PackedMatrix packed;
  JoinedMatrix stored;
  MatrixRole role;
  bool is_loaded;  // If not, `packed.data` only tells it from the others.
};

/// Where each of a model's matrices comes from, in the order of loading.
struct MatrixList {
  /// The layers' matrices stay in the files, for the list's owner to read when they are needed. Such a model runs each
  /// sequence in one step, so its layers can also take turns in the same pages.
  bool streams_layers = false;
  std::vector<ListedMatrix> matrices{};
};

}  // namespace plait
