#include "plait/ops/ops.h"

#include <deque>
#include <tuple>

#include "arguments.h"
#include "gil.h"
#include "plait/backend/device.h"
#include "plait/backend/strided_operands.h"
#include "plait/core/check.h"

namespace plait::python {
namespace {

using namespace nb::literals;

uint64_t seed_of(const TensorView& seed) {
  require<InvalidType>(!seed || (seed.dtype == DType::int64 && seed.size() == 1), "seed must be one int64");
  require(in_host_memory(seed), "seed must be on the CPU");
  return seed ? index_at(seed, 0) : 0;
}

ops::Attention attention(Arguments& a) {
  return {.q = a.quantized("q"),
          .k = a.quantized("k"),
          .v = a.quantized("v"),
          .out = a["out"],
          .lse = a["lse"],
          .causal = a.value_or("causal", false),
          .window_left = a.optional<int64_t>("window_left"),
          .window_right = a.optional<int64_t>("window_right"),
          .align = a.choice<ops::Align>("align", {"bottom_right", "top_left"}),
          .diag = a["diag"],
          .prefix_lens = a["prefix_lens"],
          .mask = a["mask"],
          .scale = a.optional<float>("scale"),
          .bias = a["bias"],
          .bias_scaled = a.value_or("bias_scaled", false),
          .alibi_slopes = a["alibi_slopes"],
          .alibi = a.choice<ops::Alibi>("alibi", {"linear", "sqrt"}),
          .q_start = a["q_start"],
          .kv_start = a["kv_start"],
          .dropout_p = a.value_or("dropout_p", 0.0F),
          .dropout_mask = a["dropout_mask"],
          .seed = seed_of(a["seed"]),
          .offset = static_cast<uint64_t>(a.value_or<int64_t>("offset", 0)),
          .cu_seqlens_q = a["cu_seqlens_q"],
          .cu_seqlens_k = a["cu_seqlens_k"],
          .q_lens = a["q_lens"],
          .kv_lens = a["kv_lens"],
          .q_begin = a["q_begin"],
          .kv_begin = a["kv_begin"],
          .block_table = a["block_table"],
          .k_prefix = a.quantized("k_prefix"),
          .v_prefix = a.quantized("v_prefix"),
          .p_scale = a.optional<float>("p_scale"),
          .quant = a.quant(),
          .softcap = a.value_or("softcap", 0.0F),
          .sinks = a["sinks"]};
}

ops::HstuAttention hstu_attention(Arguments& a) {
  return {.q = a["q"],
          .k = a["k"],
          .v = a["v"],
          .out = a["out"],
          .cu_seqlens_q = a["cu_seqlens_q"],
          .cu_seqlens_k = a["cu_seqlens_k"],
          .max_seq_len = a.value_or<int64_t>("max_seq_len", 0),
          .scale = a.optional<float>("scale"),
          .alpha = a.value_or("alpha", 1.0F),
          .causal = a.optional<bool>("causal"),
          .num_context = a["num_context"],
          .num_targets = a["num_targets"],
          .target_group_size = a.value_or<int64_t>("target_group_size", 1),
          .mask = a["mask"],
          .bias = a["bias"],
          .position_bias = a["position_bias"],
          .time_bias = a["time_bias"],
          .q_times = a["q_times"],
          .k_times = a["k_times"],
          .k_pages = a["k_pages"],
          .v_pages = a["v_pages"],
          .block_table = a["block_table"],
          .kv_lens = a["kv_lens"]};
}

ops::Jagged jagged(Arguments& a) {
  ops::Jagged call{
      .values = a.of_any_type("values"), .dense = a.of_any_type("dense"), .padding = a.of_any_type("padding")};
  for (const char* level : {"offsets0", "offsets1", "offsets2", "offsets3"}) {
    if (const TensorView offsets = a.of_any_type(level)) call.offsets.push_back(offsets);
  }
  return call;
}

ops::Rope rope(Arguments& a) {
  return {.x = a["x"],
          .cos = a["cos"],
          .sin = a["sin"],
          .out = a["out"],
          .mode = a.choice<ops::RopeMode>("mode", {"half", "quarter", "interleave", "interleave_half"}),
          .chunks = a.value_or<int64_t>("chunks", 0),
          .positions = a["positions"]};
}

ops::Groups groups(Arguments& a) { return {a["counts"], a["ends"], a.value_or("trusted", false)}; }

Activation activation(Arguments& a) {
  return a.choice<Activation>("activation", {"none", "relu", "silu", "gelu", "gelu_tanh", "fast_gelu"});
}

ops::GroupedMatmul grouped_matmul(Arguments& a) {
  return {.x = a.quantized("x"),
          .w = a.quantized("w"),
          .groups = groups(a),
          .out = a["out"],
          .split = a.choice<ops::Split>("split", {"m", "k", "none"}),
          .bias = a["bias"],
          .activation = activation(a),
          .quant = a.quant()};
}

ops::Ffn ffn(Arguments& a) {
  return {.x = a.quantized("x"),
          .w1 = a.quantized("w1"),
          .w2 = a.quantized("w2"),
          .out = a["out"],
          .activation = activation(a),
          .gate = a.choice<ops::Gate>("gate", {"none", "first", "second"}),
          .groups = groups(a),
          .b1 = a["b1"],
          .b2 = a["b2"],
          .quant = a.quant()};
}

ops::MoeUnpermute moe_unpermute(Arguments& a) {
  return {.rows = a["rows"],
          .row_of = a["row_of"],
          .out = a["out"],
          .weights = a["weights"],
          .bias = a["bias"],
          .expert_ids = a["expert_ids"],
          .skip1 = a["skip1"],
          .skip2 = a["skip2"],
          .trusted = a.value_or("trusted", false)};
}

ops::Sinkhorn sinkhorn(Arguments& a) {
  ops::Sinkhorn call{.cost = a["cost"], .out = a["out"]};
  call.tol = a.value_or("tol", call.tol);
  call.max_iters = a.value_or("max_iters", call.max_iters);
  return call;
}

/// `stream_on(gpu)` gives the address of the caller's stream.
Stream stream_for(int threads, std::optional<int> gpu, nb::handle stream_on) {
  if (!gpu) return {threads};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python has it.
  return {threads, *gpu, reinterpret_cast<void*>(nb::cast<uintptr_t>(stream_on(*gpu)))};
}

/// Binds `name(arguments, to_dlpack, threads, stream_on)`, which gives `function` the tuple that `read` makes of the
/// arguments.
template <class Function, class Read>
void define(nb::module_& module, const char* name, Function function, Read read) {
  module.def(
      name,
      [=](const nb::dict& values, nb::handle to_dlpack, int threads, nb::handle stream_on) {
        std::optional<int> gpu;
        Arguments arguments(values, to_dlpack, &gpu);
        const auto parts = read(arguments);
        const Stream stream = stream_for(threads, gpu, stream_on);
        const WithoutGil released;
        return std::apply([&](const auto&... part) { return function(part..., stream); }, parts);
      },
      "arguments"_a, "to_dlpack"_a, "threads"_a, "stream_on"_a);
}

/// The same for an operator that takes a list of calls.
template <class Call>
void define_for_list(nb::module_& module, const char* name, void (*function)(std::span<const Call>, Stream),
                     Call (*read)(Arguments&)) {
  module.def(
      name,
      [=](const nb::list& list, nb::handle to_dlpack, int threads, nb::handle stream_on) {
        std::optional<int> gpu;
        std::deque<Arguments> arguments;
        std::vector<Call> calls;
        for (const nb::handle values : list)
          calls.push_back(read(arguments.emplace_back(nb::cast<nb::dict>(values), to_dlpack, &gpu)));
        const Stream stream = stream_for(threads, gpu, stream_on);
        const WithoutGil released;
        function(calls, stream);
      },
      "calls"_a, "to_dlpack"_a, "threads"_a, "stream_on"_a);
}

template <class Call>
using Single = void (*)(const Call&, Stream);

}  // namespace

void bind_ops(nb::module_& module) {
  using std::tuple;
  nb::module_ all = module.def_submodule("ops", "Operators on named tensors, outputs included.");
  define(all, "attention", ops::attention, [](Arguments& a) { return tuple(attention(a)); });
  define(all, "attention_backward", ops::attention_backward, [](Arguments& a) {
    return tuple(attention(a),
                 ops::AttentionGradients{a["dout"], a["dlse"], a["dq"], a["dk"], a["dv"], a["dbias"], a["dsinks"]});
  });
  define(all, "hstu_attention", ops::hstu_attention, [](Arguments& a) { return tuple(hstu_attention(a)); });
  define(all, "hstu_attention_backward", ops::hstu_attention_backward, [](Arguments& a) {
    return tuple(hstu_attention(a), ops::HstuGradients{a["dout"], a["dq"], a["dk"], a["dv"], a["dbias"],
                                                       a["dposition_bias"], a["dtime_bias"]});
  });
  define(all, "asynchronous_complete_cumsum", ops::asynchronous_complete_cumsum,
         [](Arguments& a) { return tuple(a.of_any_type("x"), a.of_any_type("out")); });
  define(all, "jagged_to_padded_dense", ops::jagged_to_padded_dense, [](Arguments& a) { return tuple(jagged(a)); });
  define(all, "dense_to_jagged", ops::dense_to_jagged, [](Arguments& a) { return tuple(jagged(a)); });
  define(all, "permute_2D_sparse_data", ops::permute_2D_sparse_data, [](Arguments& a) {
    return tuple(ops::PermuteSparse{a["permute"], a["lengths"], a.of_any_type("values"), a.of_any_type("weights"),
                                    a["out_lengths"], a.of_any_type("out_values"), a.of_any_type("out_weights")});
  });
  define(all, "merge_attention", ops::merge_attention,
         [](Arguments& a) { return tuple(ops::MergeAttention{a["outs"], a["lses"], a["out"], a["lse"]}); });

  define(all, "rope", Single<ops::Rope>{ops::rope}, [](Arguments& a) { return tuple(rope(a)); });
  define_for_list<ops::Rope>(all, "rope_each", ops::rope, rope);
  define(all, "rope_backward", ops::rope_backward,
         [](Arguments& a) { return tuple(rope(a), ops::RopeGradients{a["dout"], a["dx"], a["dcos"], a["dsin"]}); });

  define(all, "grouped_matmul", Single<ops::GroupedMatmul>{ops::grouped_matmul},
         [](Arguments& a) { return tuple(grouped_matmul(a)); });
  define(all, "grouped_matmul_backward", ops::grouped_matmul_backward, [](Arguments& a) {
    return tuple(grouped_matmul(a), ops::GroupedMatmulGradients{a["dout"], a["dx"], a["dw"], a["dbias"]});
  });
  define(all, "grouped_bias_grad", ops::grouped_bias_grad,
         [](Arguments& a) { return tuple(a["dy"], groups(a), a["out"]); });
  define(all, "ffn", ops::ffn, [](Arguments& a) { return tuple(ffn(a)); });
  define(all, "ffn_backward", ops::ffn_backward, [](Arguments& a) {
    return tuple(ffn(a), ops::FfnGradients{a["dout"], a["dx"], a["dw1"], a["dw2"], a["db1"], a["db2"]});
  });

  define(all, "moe_permute", ops::moe_permute, [](Arguments& a) {
    return tuple(ops::MoePermute{.x = a["x"],
                                 .expert_ids = a["expert_ids"],
                                 .rows = a["rows"],
                                 .row_of = a["row_of"],
                                 .counts = a["counts"],
                                 .offered = a["offered"],
                                 .quant = a.quant(),
                                 .scales = a["scales"],
                                 .smooth = a["smooth"],
                                 .trusted = a.value_or("trusted", false)});
  });
  define(all, "moe_unpermute", ops::moe_unpermute, [](Arguments& a) { return tuple(moe_unpermute(a)); });
  define(all, "moe_unpermute_backward", ops::moe_unpermute_backward, [](Arguments& a) {
    return tuple(moe_unpermute(a), ops::MoeUnpermuteGradients{a["dout"], a["drows"], a["dweights"], a["dbias"]});
  });
  define(all, "expert_ends", ops::expert_ends, [](Arguments& a) { return tuple(a["sorted_ids"], a["ends"]); });
  define(all, "sinkhorn", ops::sinkhorn, [](Arguments& a) { return tuple(sinkhorn(a)); });
  define(all, "sinkhorn_backward", ops::sinkhorn_backward,
         [](Arguments& a) { return tuple(sinkhorn(a), a["dout"], a["dcost"]); });

  define(all, "quantize_mx", ops::quantize, [](Arguments& a) {
    return tuple(ops::Quantize{a["x"], {a.of_any_type("out"), a.of_any_type("out_scale")}, true});
  });
  define(all, "quantize", ops::quantize, [](Arguments& a) {
    return tuple(ops::Quantize{a["x"], a.quantized("out"), a.value_or("choose_scale", false)});
  });
}

}  // namespace plait::python
