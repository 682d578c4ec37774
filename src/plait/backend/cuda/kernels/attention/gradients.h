#pragma once

// Attention's gradients. With the weights P = exp(S - lse), dropout's mask Z, and Δ = (dO·out - dlse) / gain:
//
//   dS = P∘((dO·Vᵀ)∘Z - Δ)     dQ = gain·scale·dS·K     dK = gain·scale·dSᵀ·Q     dV = gain·(P∘Z)ᵀ·dO
//
// With a softcap, dS is multiplied by the cap's derivative before it meets K and Q. HSTU differs only in how P and dS
// come from S and dO·Vᵀ.
//
// One block computes each sum, in a fixed order, so every run gives the same bits. For that, the kernels for the
// queries, for the keys and for the biases each compute dS anew.

#include "plait/backend/cuda/kernels/attention/float_tiles.h"

namespace plait::cuda {

/// What all pairs of one query share.
struct QueryTerms {
  /// What the quick formulas on tensor cores need.
  struct alignas(8) Quick {
    float offset;  // -lse·log₂e
    float delta;
  };

  Quick quick;
  float lse;  // +inf for a query that sees nothing, which gives weights of 0.
  /// What a large lse lost when it was rounded. With scores near the lowest float, that is the whole logarithm of the
  /// number of keys.
  float lse_remainder;
  DropoutDraws draws;
};

/// Each lacks the `gain`.
struct PairGradient {
  float weight = 0;
  float dscore = 0;
  float dbias = 0;  // The bias is added after the cap, so its gradient does not pass through the cap.
};

struct GradientProblem : AttentionProblem {
  PLAIT_DEVICE QueryTerms* terms_of(const AttendingSequence& seq, int64_t head) const {
    return terms + (seq.index * terms_batch_stride + head * terms_head_stride + seq.first_query);
  }

  /// For a pair that the sequence and the mask show. `dweight` is dO·v, or 0 if the weight was dropped.
  PLAIT_DEVICE PairGradient differentiate(const AttendingSequence& seq, int64_t head, int i, int j, float product,
                                          float dweight) const {
    if (hstu) {
      const auto [weight, slope] = hstu_weight(seq, head, i, j, product);
      const float dscore = slope == 0 ? 0 : slope * dweight;
      return {weight, dscore, dscore};
    }
    const float unbiased = capped(rules.scale * product);
    const float score = biased(unbiased, seq.index, head, i, j, seq.offset(i, j));
    if (score == -kInfinity) return {};
    const QueryTerms& query = terms_of(seq, head)[i];
    const float exponent = score - query.lse - query.lse_remainder;
    const float weight = expf(exponent > 0 ? 0 : exponent);
    const float dbias = weight * (dweight - query.quick.delta);
    const float cap_share = rules.softcap != 0 ? unbiased / rules.softcap : 0;
    return {weight, dbias * (1 - cap_share * cap_share), dbias};
  }

  /// Calls `use(r, the gradient)` for this thread's pairs in a square whose rows are queries. Without `with_dscores`,
  /// only the weights are right. All threads must call this together.
  template <class Use>
  PLAIT_DEVICE void differentiate_square(FloatTiles& tiles, const AttendingSequence& seq, int64_t head, int first_query,
                                         int first_key, bool with_dscores, const Use& use) const {
    std::array<FloatTiles::ByOwnRow, 2> products{};
    const int loaded = FloatTiles::loaded_row();
    PLAIT_NO_UNROLL
    for (int part = 0; part < (with_dscores ? 2 : 1); ++part) {
      const AttentionOperand& of_keys = part == 0 ? k : v;
      products[part] = tiles.products(query_row(part == 0 ? q : dout, seq, head, first_query + loaded),
                                      dense_key_row(of_keys, seq, head / group, first_key + loaded), of_keys.width);
    }
    const int j = first_key + FloatTiles::own_column();
    const SeenColumns seers = seq.queries_of(j);
    PLAIT_NO_UNROLL
    for (int r = 0; r < FloatTiles::kOwnRows; ++r) {
      const int i = first_query + FloatTiles::row_of(r);
      PairGradient pair;
      if (i >= 0 && seers.has(i) && !is_masked(seq.index, head, i, j)) {
        const bool kept = !dropout || is_kept(terms_of(seq, head)[i].draws, seq.index, head, i, j);
        pair = differentiate(seq, head, i, j, products[0][r], kept ? products[1][r] : 0);
        if (!kept) pair.weight = 0;
      }
      use(r, pair);
    }
  }

  /// Whether the sequence shows any pair of such a square. All lanes of a warp must call this together.
  static PLAIT_DEVICE bool shows_any(const AttendingSequence& seq, int first_query, int first_key) {
    return ballot(seq.keys_of(first_query + FloatTiles::own_column()).bits<FloatTiles::kSide>(first_key) != 0) != 0;
  }

  /// There are no gradients of pages.
  static PLAIT_DEVICE OperandRow dense_key_row(const AttentionOperand& tensor, const AttendingSequence& seq,
                                               int64_t head, int j) {
    return seq.has_key(j) ? OperandRow{&tensor, seq.index, seq.first_key + j, head} : OperandRow{};
  }

  AttentionOperand dout;
  AttentionOperand dq;
  AttentionOperand dk;
  AttentionOperand dv;
  int64_t most_key_places = 0;
  QueryTerms* terms = nullptr;  // Shaped as lse. HSTU has none.
  int64_t terms_batch_stride = 0;
  int64_t terms_head_stride = 0;
};

// These write dq, dk and dv, padding included. They may use the third scratch area.
void tiled_gradients(const GradientProblem& problem, const TensorView& dk);
void float_gradients(const GradientProblem& problem);

/// `dbias` is broadcast to [B, H, queries, keys].
void sum_dbias(const GradientProblem& problem, const TensorView& dbias);
/// Writes `dtime_bias`, and the entries of `dposition_bias` that the sequences reach. It uses the third scratch area.
void sum_relative_dbias(const GradientProblem& problem, const HstuWeights& hstu);

}  // namespace plait::cuda
