#include "plait/generate/engine/step_writer.h"

#include <algorithm>

#include "plait/core/integers.h"

namespace plait {
namespace {

int32_t count(const auto& list) { return static_cast<int32_t>(list.size()); }

int32_t label_at(const TokenIds& labels, int32_t position) {
  return labels.empty() ? -1 : labels[std::min(position, count(labels) - 1)];
}

/// Adds some of a sequence's tokens. Each group of pages has an entry for all of a sequence's pages, so
/// that the sequence starts at the same place in every group's block table.
const BatchedSequence& write_tokens(TokenBatch& batch, const TokenIds& tokens, Interval positions,
                                    int64_t bidirectional, int64_t page_tokens) {
  const BatchedSequence last = batch.sequences.empty() ? BatchedSequence{} : batch.sequences.back();
  batch.sequences.push_back({.first_query = count(batch.tokens),
                             .queries = static_cast<int32_t>(positions.size()),
                             .length = static_cast<int32_t>(positions.end),
                             .first_page = last.first_page + static_cast<int32_t>(ceil_div(last.length, page_tokens)),
                             .bidirectional = static_cast<int32_t>(bidirectional)});
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    batch.tokens.push_back(tokens[position]);
    batch.positions.push_back(static_cast<int32_t>(position));
  }
  return batch.sequences.back();
}

void write_slots(GroupTables& group, std::span<const int32_t> pages, Interval positions, int64_t page_tokens) {
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    group.slots.push_back(static_cast<int32_t>(pages[position / page_tokens] * page_tokens + position % page_tokens));
  }
}

void write_pages(GroupTables& group, std::span<const int32_t> pages) {
  for (const int32_t page : pages) group.block_table.push_back(page);
}

void write_recurrent_slots(GroupTables& group, std::span<const int32_t> slots, const PageTable& table, int64_t first) {
  group.block_table.push_back(slots.front());
  for (int64_t position = first, next = 0; position < table.length; ++position) {
    group.slots.push_back(position + 1 == table.slot_lengths[next] ? slots[next++] : kNoPage);
  }
}

/// Lets `rows` read a source, whose pages are `source`.
void write_source_rows(TokenBatch& batch, const PageTable& source, const BatchedSequence& rows,
                       const StateLayout& layout) {
  const auto any = std::ranges::find(layout.groups, StateKind::source, &StateGroup::kind) - layout.groups.begin();
  const std::vector<int32_t>& table = batch.groups[any].block_table;
  if (!batch.sources.empty() && table[batch.sources.back().first_page] == source.pages[any].front()) {
    batch.sources.back().queries += rows.queries;
    return;
  }
  const auto length = static_cast<int32_t>(source.length);
  batch.sources.push_back({.first_query = rows.first_query,
                           .queries = rows.queries,
                           .length = length,
                           .first_page = count(table),
                           .bidirectional = length});
  for (size_t group = 0; group < layout.groups.size(); ++group) write_pages(batch.groups[group], source.pages[group]);
}

/// A long list of banned tokens gives every sequence the same edits, which the step then holds once.
void share_edits(Step& step, Selection& newest) {
  if (step.selections.empty()) return;
  const auto edits_of = [&](const Selection& each) {
    return std::span(step.edits).subspan(each.first_edit, each.edits);
  };
  const auto same = [](const ScoreEdit& a, const ScoreEdit& b) {
    return a.token == b.token && a.kind == b.kind && a.amount == b.amount;
  };
  if (newest.edits == 0 || !std::ranges::equal(edits_of(newest), edits_of(step.selections.back()), same)) return;
  step.edits.resize(newest.first_edit);
  newest.first_edit = step.selections.back().first_edit;
}

}  // namespace

void write_source(Step& step, const Job& job, const Branch& branch, const StateLayout& layout) {
  const Interval all{0, std::ssize(job.source)};
  const int32_t first_page = write_tokens(step.encoder, job.source, all, all.end, layout.page_tokens).first_page;
  GroupTables& scratch = step.encoder.groups.front();
  for (int32_t page = 0; page < ceil_div(all.end, layout.page_tokens); ++page) {
    scratch.block_table.push_back(first_page + page);
  }
  write_slots(scratch, std::span(scratch.block_table).subspan(first_page), all, layout.page_tokens);
  for (size_t group = 0; group < layout.groups.size(); ++group) {
    if (layout.groups[group].kind != StateKind::source) continue;
    write_slots(step.decoder.groups[group], branch.source.pages[group], all, layout.page_tokens);
  }
}

const BatchedSequence& write_sequence(TokenBatch& batch, const TokenIds& tokens, const PageTable& table, int64_t first,
                                      const StateLayout& layout, int64_t bidirectional) {
  const Interval positions{first, table.length};
  const BatchedSequence& sequence = write_tokens(batch, tokens, positions, bidirectional, layout.page_tokens);
  for (size_t group = 0; group < layout.groups.size(); ++group) {
    if (layout.groups[group].kind == StateKind::tokens) {
      write_pages(batch.groups[group], table.pages[group]);
      write_slots(batch.groups[group], table.pages[group], positions, layout.page_tokens);
    } else if (layout.groups[group].kind == StateKind::slot) {
      write_recurrent_slots(batch.groups[group], table.pages[group], table, first);
    }
  }
  if (layout.regimes.short_context > 0) batch.regimes.resize(batch.tokens.size(), static_cast<int32_t>(table.regime));
  return sequence;
}

void write_inputs(Step& step, const Job& job, const Branch& branch, int64_t first, const StateLayout& layout) {
  TokenBatch& batch = step.decoder;
  const BatchedSequence& sequence =
      write_sequence(batch, branch.tokens, branch.cache, first, layout, job.bidirectional);
  for (auto position = static_cast<int32_t>(first); !job.token_types.empty() && position < sequence.length;
       ++position) {
    batch.token_types.push_back(label_at(job.token_types, position));
    batch.roles.push_back(label_at(job.roles, position));
  }
  if (job.adapter >= 0 || !batch.adapters.empty()) {
    batch.adapters.resize(sequence.first_query, -1);
    batch.adapters.resize(batch.tokens.size(), job.adapter);
  }
  if (!job.source.empty()) write_source_rows(batch, branch.source, sequence, layout);
}

void write_outputs(Step& step, StepMasks& masks, Job& job, int32_t index, FunctionRef<void(int32_t)> on_selection) {
  const Branch& branch = job.branches[index];
  for (int64_t next = job.next_index(branch); next <= branch.cache.length; ++next) {
    Selection selection = job.search
                              ? job.search->process(std::span(branch.tokens).first(next), job.input(), step.edits)
                              : Selection{.rule = Selection::Rule::given,
                                          .given_token = branch.tokens[next],
                                          .alternatives = job.scored_alternatives};
    if (job.search && job.search->masks(next)) selection.mask = masks.add(job, index, next);
    share_edits(step, selection);
    // Every sample draws its first token from the end of the prompt.
    const int32_t end = job.forked || job.beams ? index + 1 : count(job.branches);
    for (int32_t owner = index; owner < end; ++owner) {
      if (job.search) selection.draw = job.search->draw(owner, next);
      selection.first_choice = step.choices();
      step.selections.push_back(selection);
      step.output_rows.push_back(count(step.decoder.tokens) - 1 - static_cast<int32_t>(branch.cache.length - next));
      on_selection(owner);
    }
  }
}

}  // namespace plait
