#include "mirror.h"

#include <map>
#include <vector>

namespace plait::test {
namespace {

const Backend& gpu() { return find_backend(Device::cuda); }

/// The GPU's copies of one call's operands. Views of the very same bytes share one.
class Twins {
 public:
  void send(auto&... operands) { (send_one(operands), ...); }

  /// The floats may be absent.
  void send_floats(const float*& floats, int64_t count) {
    if (floats != nullptr) floats = reinterpret_cast<const float*>(twin_of(floats, count * sizeof(float), false));
  }

  void fetch_changes() {
    for (const auto& [host, twin] : twins_) {
      if (twin.may_change) gpu().read_back(host.first, twin.data, host.second);
    }
  }

 private:
  struct Twin {
    Buffer memory;
    std::byte* data = nullptr;
    bool may_change = false;
  };

  std::byte* twin_of(const void* host, int64_t bytes, bool may_change) {
    Twin& twin = twins_[{const_cast<void*>(host), bytes}];
    if (twin.data != nullptr) return twin.data;
    const int64_t misalignment = reinterpret_cast<uintptr_t>(host) % 16;
    twin.memory = gpu().allocate(misalignment + bytes);
    twin.data = twin.memory.data() + misalignment;
    twin.may_change = may_change;
    gpu().copy(twin.data, host, bytes);
    return twin.data;
  }

  void send_one(TensorView& view) {
    if (!view) return;
    view.data = twin_of(view.data, footprint(view).end, true);
    view.device = Device::cuda;
  }

  template <class T>
  void send_one(std::span<T>& items) {
    items = {reinterpret_cast<T*>(twin_of(items.data(), items.size_bytes(), !std::is_const_v<T>)), items.size()};
  }

  std::map<std::pair<void*, int64_t>, Twin> twins_;
};

void with_twins(FunctionRef<void(Twins&)> call) {
  gpu().run({}, [&] {
    Twins twins;
    call(twins);
    twins.fetch_changes();
  });
}

template <auto kKernel, auto... kOperands>
constexpr auto kMirrored = []<class Args>(const Args& host) {
  with_twins([&](Twins& twins) {
    Args args = host;
    twins.send(args.*kOperands...);
    (gpu().*kKernel)(args);
  });
};

void route_by_rules(const RouteArgs& host, const RouteRules& host_rules) {
  with_twins([&](Twins& twins) {
    RouteArgs a = host;
    RouteRules rules = host_rules;
    twins.send(a.logits, a.expert_ids, a.weights);
    twins.send_floats(rules.rank_bias, a.logits.width());
    twins.send_floats(rules.expert_scales, a.logits.width());
    gpu().route_by_rules(a, rules);
  });
}

void delta_rule(const DeltaRuleArgs& host) {
  with_twins([&](Twins& twins) {
    DeltaRuleArgs a = host;
    twins.send(a.queries, a.keys, a.values, a.strengths, a.times, a.sequences, a.out);
    twins.send_floats(a.time_bias, a.times.width());
    twins.send_floats(a.rates, a.times.width());
    std::vector slots(a.slots.begin(), a.slots.end());
    for (RecurrentSlots& part : slots) twins.send(part.reads, part.writes);
    a.slots = slots;
    gpu().delta_rule(a);
  });
}

void low_rank(const LowRankArgs& host) {
  with_twins([&](Twins& twins) {
    LowRankArgs a = host;
    twins.send(a.x, a.adapters, a.out, a.expert_ids, a.row_of);
    twins.send_floats(a.bias, a.out.width());
    std::vector terms(a.terms.begin(), a.terms.end());
    for (LowRankTerm& term : terms) twins.send(term.down, term.up);
    a.terms = terms;
    gpu().low_rank(a);
  });
}

Backend make_mirror() {
  Backend mirror = gpu();
  mirror.run = [](const Stream&, FunctionRef<void()> body) { body(); };
  mirror.allocate = [](int64_t bytes) {
    Buffer memory;
    gpu().run({}, [&] { memory = gpu().allocate(bytes); });
    return memory;
  };
  mirror.copy = [](void* to, const void* from, int64_t bytes) { gpu().run({}, [&] { gpu().copy(to, from, bytes); }); };
  mirror.read_back = [](void* to, const void* from, int64_t bytes) {
    gpu().run({}, [&] { gpu().read_back(to, from, bytes); });
  };
  mirror.widen = [](const TensorView& source, const TensorView& out) {
    with_twins([&](Twins& twins) {
      TensorView twin = out;
      twins.send(twin);
      gpu().widen(source, twin);
    });
  };
  mirror.matmul_and_norm = [](const MatmulArgs& first, const NormArgs& second) {
    with_twins([&](Twins& twins) {
      MatmulArgs a = first;
      NormArgs b = second;
      twins.send(a.x, a.bias, a.residual, a.out, b.x, b.gain, b.bias, b.out, b.residual);
      gpu().matmul_and_norm(a, b);
    });
  };
  mirror.pack = kMirrored<&Backend::pack>;
  mirror.matmul = kMirrored<&Backend::matmul, &MatmulArgs::x, &MatmulArgs::bias, &MatmulArgs::residual,
                            &MatmulArgs::out, &MatmulArgs::groups>;
  mirror.embed = kMirrored<&Backend::embed, &EmbedArgs::ids, &EmbedArgs::out>;
  mirror.gather = kMirrored<&Backend::gather, &GatherArgs::x, &GatherArgs::rows, &GatherArgs::out>;
  mirror.norm =
      kMirrored<&Backend::norm, &NormArgs::x, &NormArgs::gain, &NormArgs::bias, &NormArgs::out, &NormArgs::residual>;
  mirror.softcap = [](const TensorView& x, float cap) {
    with_twins([&](Twins& twins) {
      TensorView twin = x;
      twins.send(twin);
      gpu().softcap(twin, cap);
    });
  };
  mirror.short_convolution = [](const ShortConvolutionArgs& host) {
    with_twins([&](Twins& twins) {
      ShortConvolutionArgs a = host;
      twins.send(a.x, a.input_gate, a.output_gate, a.taps, a.bias, a.sequences, a.slots.reads, a.slots.writes, a.out);
      gpu().short_convolution(a);
    });
  };
  mirror.rope_table = kMirrored<&Backend::rope_table, &RopeTableArgs::positions, &RopeTableArgs::frequencies,
                                &RopeTableArgs::cos, &RopeTableArgs::sin, &RopeTableArgs::regimes>;
  mirror.rope = kMirrored<&Backend::rope, &ops::Rope::x, &ops::Rope::cos, &ops::Rope::sin, &ops::Rope::out>;
  mirror.store_kv = kMirrored<&Backend::store_kv, &StoreKvArgs::keys, &StoreKvArgs::values, &StoreKvArgs::slots>;
  mirror.attention = kMirrored<&Backend::attention, &AttentionArgs::queries, &AttentionArgs::sequences,
                               &AttentionArgs::block_table, &AttentionArgs::out, &AttentionArgs::position_bias>;
  mirror.route = kMirrored<&Backend::route, &RouteArgs::logits, &RouteArgs::expert_ids, &RouteArgs::weights>;
  mirror.route_by_rules = route_by_rules;
  mirror.clamped_swiglu = kMirrored<&Backend::clamped_swiglu, &ClampedSwigluArgs::x, &ClampedSwigluArgs::bias,
                                    &ClampedSwigluArgs::groups, &ClampedSwigluArgs::out>;
  mirror.delta_rule = delta_rule;
  mirror.low_rank = low_rank;
  mirror.select = kMirrored<&Backend::select, &SelectArgs::logits, &SelectArgs::selections, &SelectArgs::edits,
                            &SelectArgs::choices, &SelectArgs::masks>;
  return mirror;
}

}  // namespace

const Backend& mirrored_gpu() {
  static const Backend kMirror = make_mirror();
  return kMirror;
}

}  // namespace plait::test
