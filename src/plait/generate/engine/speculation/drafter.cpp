#include "plait/generate/engine/speculation/drafter.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "plait/generate/engine/model_state.h"
#include "plait/generate/engine/step_writer.h"

namespace plait {
namespace {

int64_t wanted_guesses(const Proposal& proposal) {
  return std::clamp<int64_t>(proposal.options().num_assistant_tokens.value_or(proposal.most), 0, proposal.most);
}

}  // namespace

Drafter::Drafter(Model draft, const Model& target, const GeneratorOptions& options)
    : model_(std::move(draft)),
      cache_(make_cache(model_, model_.kv_pages, options)),
      target_vocabulary_(target.info.vocab_size),
      least_cost_(static_cast<double>(model_.info.step_bytes) / static_cast<double>(target.info.step_bytes)),
      cost_(least_cost_) {
  step_.encoder.groups.resize(1);
  step_.decoder.groups.resize(model_.layout.groups.size());
}

void Drafter::propose(GuessPlan& plan) {
  try {
    choose_drafting(plan);
    write_first_step(plan);
    for (TensorView hidden = target_hidden(); step_.tokens() > 0; hidden = runner_.hidden()) {
      run_step(plan, hidden);
      write_further_step(plan);
    }
  } catch (const OutOfMemoryError&) {  // The target may still have enough.
    return start_afresh(plan);
  } catch (...) {
    start_afresh(plan);
    throw;
  }
  drop_guessing(plan);
}

/// After a step that threw, whose pages were never written.
void Drafter::start_afresh(GuessPlan& plan) {
  drop_guessing(plan);
  cache_.forget_prefixes();
  for (const Proposal& proposal : plan.proposals()) release(proposal.branch());
}

void Drafter::release(const Branch& branch) {
  if (auto node = sequences_.extract(&branch)) cache_.release(node.mapped().verified);
}

Drafter::DraftSequence& Drafter::sequence_of(const Proposal& proposal) {
  const auto [entry, is_new] = sequences_.try_emplace(&proposal.branch());
  DraftSequence& draft = entry->second;
  if (is_new) {
    const int64_t longest = std::min(proposal.job->max_length(), model_.info.max_positions);
    draft.tokens.reserve(longest);
    cache_.reserve(draft.verified, longest);
    draft.verified.salt = proposal.branch().cache.salt;
  }
  return draft;
}

void Drafter::resume(DraftSequence& draft, std::span<const int32_t> tokens, const Job& job) {
  cache_.reuse_prefix(draft.verified, tokens, job.prompt_length - 1);
  draft.tokens.assign(tokens.begin(), tokens.begin() + draft.verified.length);
}

void Drafter::choose_drafting(GuessPlan& plan) {
  drafting_.clear();
  for (Proposal& proposal : plan.proposals()) {
    const Guesses& guesses = proposal.guesses();
    const bool has_better = !guesses.list().empty() && guesses.list().front().chance > guesses.draft_chance();
    const bool fits = std::ssize(proposal.branch().tokens) + wanted_guesses(proposal) <= model_.info.max_positions;
    if (wanted_guesses(proposal) == 0 || proposal.is_fixed || has_better || !fits) continue;
    drafting_.push_back(&proposal);
  }
  // A cost that slow steps have raised would otherwise never be measured again.
  constexpr double kForgotten = 0.01;
  cost_ = std::min(cost_, std::lerp(cost_, least_cost_, kForgotten));
  drop_unless_worth(plan);
}

void Drafter::drop_unless_worth(GuessPlan& plan) {
  if (drafting_.empty() || plan.is_worth_drafting(drafting_, cost_)) return;
  std::erase_if(drafting_, [](const Proposal* each) { return !each->options().num_assistant_tokens; });
}

void Drafter::write_first_step(GuessPlan& plan) {
  clear_all(step_, masks_, selecting_, written_);
  for (Proposal& proposal : plan.proposals()) {
    if (proposal.options().num_assistant_tokens.value_or(1) <= 0) continue;
    const bool wants_guess = std::ranges::binary_search(drafting_, &proposal);
    DraftSequence& draft = sequence_of(proposal);
    const bool is_level = catch_up(proposal, wants_guess, draft);
    if (write_unread(draft, draft.verified) && is_level && wants_guess) write_selection(proposal);
  }
  step_.vocabulary = useful_vocabulary();
}

void Drafter::write_further_step(GuessPlan& plan) {
  drop_unless_worth(plan);
  const bool takes_hidden = model_.network.decoder.embeddings.hidden_input.has_value();
  clear_all(step_, masks_, selecting_, written_);
  for (Proposal* proposal : drafting_) {
    DraftSequence& draft = sequence_of(*proposal);
    if (draft.guessing.length == 0) cache_.fork(draft.verified, draft.guessing);
    draft.tokens.push_back(proposal->branch().tokens.back());
    if (takes_hidden) step_.hidden_rows.push_back(draft.output_row);
    if (write_unread(draft, draft.guessing)) write_selection(*proposal);
  }
}

/// Adds to the step the tokens that `table` lacks. Returns false if there are none, or no pages for them.
bool Drafter::write_unread(DraftSequence& draft, PageTable& table) {
  const int64_t first = table.length;
  if (std::ssize(draft.tokens) == first || !cache_.extend(table, draft.tokens, 0, step_.copies)) {
    draft.tokens.resize(first);
    step_.hidden_rows.resize(std::min(step_.hidden_rows.size(), step_.decoder.tokens.size()));
    return false;
  }
  write_sequence(step_.decoder, draft.tokens, table, first, cache_.layout());
  written_.push_back(&table);
  return true;
}

void Drafter::write_selection(Proposal& proposal) {
  Job& job = *proposal.job;
  const Search& search = job.search.value();
  const TokenIds& tokens = proposal.branch().tokens;
  Selection selection = search.process(tokens, job.input(), step_.edits);
  if (search.masks(std::ssize(tokens))) selection.mask = masks_.add(job, proposal.index, std::ssize(tokens));
  selection.draw = search.draw(proposal.index, std::ssize(tokens));
  selection.renormalise = selection.rule == Selection::Rule::sample || selection.changes_scores();
  selection.alternatives = 0;
  selection.first_choice = step_.choices();
  sequence_of(proposal).output_row = static_cast<int32_t>(step_.selections.size());
  step_.selections.push_back(selection);
  step_.output_rows.push_back(static_cast<int32_t>(step_.tokens()) - 1);
  selecting_.push_back(&proposal);
}

/// A large vocabulary is most of a small network's weights. Tokenizers number their commonest tokens first, so a
/// text's recent tokens show how much of it is needed.
int64_t Drafter::useful_vocabulary() {
  constexpr int64_t kLeast = 32768;
  constexpr size_t kRecent = 256;
  constexpr int64_t kMissedOneIn = 50;
  const int64_t whole = std::min(target_vocabulary_, model_.info.vocab_size);
  if (whole < 2 * kLeast || step_.has_masks()) return whole;
  int64_t needed = kLeast;
  for (const Proposal* proposal : selecting_) {
    const TokenIds& tokens = proposal->branch().tokens;
    recent_tokens_.assign(tokens.end() - static_cast<ptrdiff_t>(std::min(tokens.size(), kRecent)), tokens.end());
    const auto rare = recent_tokens_.begin() + std::ssize(recent_tokens_) / kMissedOneIn;
    std::ranges::nth_element(recent_tokens_, rare, std::greater());
    needed = std::max<int64_t>(needed, *rare + *rare / 4);
  }
  return std::min(round_up(needed, kLeast / 2), whole);
}

/// Makes `drafting_` those that got a guess and have room for another.
void Drafter::run_step(GuessPlan& plan, const TensorView& hidden) {
  const auto start = std::chrono::steady_clock::now();
  for (ScoreEdit& edit : step_.edits) {
    if (edit.token >= step_.vocabulary) edit = {.token = 0, .kind = ScoreEdit::Kind::add, .amount = 0};
  }
  const auto compute_masks = [&] { return masks_.compute(target_vocabulary_, step_.vocabulary); };
  const std::span<const Choice> choices = runner_.run(step_, compute_masks, hidden);
  for (PageTable* table : written_) cache_.commit(*table);
  drafting_.clear();
  for (size_t i = 0; i < choices.size(); ++i) {
    Proposal& proposal = *selecting_[i];
    if (choices[i].token < 0) continue;  // The target will find out whether the request is at fault.
    // Prompt lookup's guesses stand until there is one to replace them.
    if (proposal.guesses().source() != GuessSource::draft) proposal.guesses().restart(GuessSource::draft);
    proposal.is_fixed = proposal.options().num_assistant_tokens.has_value();
    proposal.guesses().add(choices[i].token, std::min(std::exp(choices[i].log_prob), 1.0F));
    proposal.branch().tokens.push_back(choices[i].token);  // For the rules that choose the next.
    if (std::ssize(proposal.guesses().list()) < wanted_guesses(proposal)) drafting_.push_back(&proposal);
  }
  if (choices.empty()) return;
  plan.spend(cost_);
  // A step that read part of a prompt says nothing of the next one's cost.
  constexpr int64_t kFewRowsEach = 4;
  if (plan.plain_seconds() == 0 || step_.tokens() > kFewRowsEach * std::ssize(choices)) return;
  constexpr double kLearningRate = 0.1;
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  cost_ = std::lerp(cost_, std::min(seconds / plan.plain_seconds(), 3 * cost_), kLearningRate);
}

void Drafter::drop_guessing(GuessPlan& plan) {
  for (const Proposal& proposal : plan.proposals()) {
    const auto found = sequences_.find(&proposal.branch());
    if (found == sequences_.end()) continue;
    DraftSequence& draft = found->second;
    cache_.release(draft.guessing);
    draft.tokens.resize(draft.verified.length);
    proposal.branch().tokens.resize(proposal.job->next_index(proposal.branch()));
  }
}

}  // namespace plait
