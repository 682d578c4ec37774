// A model's whole predictions, for `plait perplexity` and `plait quantize`.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "plait/generate/engine/probe.h"
#include "progress.h"

namespace plait::python {
namespace {

using nb::literals::operator""_a;
using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void bind_logit_reader(nb::module_& module) {
  nb::class_<LogitReader>(module, "LogitReader")
      .def(
          "__init__",
          [](LogitReader* place, const std::filesystem::path& checkpoint, const std::string& weight_dtype,
             const std::string& kv_dtype, const std::string& device, std::optional<int64_t> threads,
             const std::optional<std::string>& adapter, nb::handle on_progress) {
            with_progress(on_progress, [&](const auto& report) {
              new (place) LogitReader(checkpoint, {.weight_dtype = parse_dtype("weight_dtype", weight_dtype),
                                                   .kv_dtype = parse_dtype("kv_dtype", kv_dtype),
                                                   .device = device,
                                                   .threads = threads,
                                                   .max_batch_size = 1,
                                                   .on_progress = report,
                                                   .adapter = adapter});
            });
          },
          "checkpoint"_a, nb::kw_only(), "weight_dtype"_a, "kv_dtype"_a, "device"_a, "threads"_a.none(),
          "adapter"_a.none(), "on_progress"_a.none())
      .def_prop_ro("info", &LogitReader::info, nb::rv_policy::copy)
      .def(
          "read",
          [](LogitReader& self, TokenIds tokens, int64_t first, const FloatRows& out) {
            const WithoutGil released;
            self.read({std::move(tokens), first}, {out.data(), out.size()});
          },
          "tokens"_a, "first"_a, "out"_a.noconvert());
}

/// Each matrix as (its parts, its role, whether it is gated, whether it is transposed). A part is a tensor's name, and
/// the first and the end of its rows.
nb::list list_matrices(const Probe& probe) {
  nb::list matrices;
  for (const auto& [packed, stored, role, is_loaded] : probe.matrices()) {
    nb::list parts;
    for (const auto& [tensor, rows] : stored.parts) parts.append(nb::make_tuple(tensor.name, rows.begin, rows.end));
    const char* kind = role == MatrixRole::vocabulary    ? "vocabulary"
                       : role == MatrixRole::small_table ? "small"
                                                         : "layer";
    matrices.append(nb::make_tuple(parts, kind, packed.gated, stored.transposed));
  }
  return matrices;
}

/// The array is valid only while the watcher runs.
nb::object borrow(const TensorView& matrix) {
  const nb::ndarray<nb::numpy, float> array(matrix.data,
                                            {static_cast<size_t>(matrix.shape[0]), static_cast<size_t>(matrix.width())},
                                            nb::handle(), {matrix.strides[0], 1});
  return nb::cast(array, nb::rv_policy::reference);
}

void run_probe(Probe& probe, const std::vector<std::pair<TokenIds, int64_t>>& texts, const FloatRows& logits,
               nb::handle watcher) {
  std::vector<Window> windows;
  windows.reserve(texts.size());
  for (const auto& [tokens, first] : texts) windows.push_back({tokens, first});
  WithoutGil released;
  const auto watch = [&](int64_t matrix, const TensorView& x, const TensorView& out, Probe::Multiply multiply) {
    const auto multiply_with = [&](const std::optional<FloatRows>& noise) {
      const WithoutGil released_again;
      multiply(noise ? TensorView::contiguous(noise->data(), DType::f32, {noise->shape_ptr()[0], noise->shape_ptr()[1]})
                     : TensorView());
    };
    released.briefly_with_gil([&] {
      watcher(matrix, borrow(x), borrow(out), nb::cpp_function(multiply_with, "noise"_a.noconvert().none()));
    });
  };
  probe.run(windows, {logits.data(), logits.size()}, watch);
}

void bind_probe(nb::module_& module) {
  nb::class_<Probe>(module, "Probe")
      .def(
          "__init__",
          [](Probe* place, const std::filesystem::path& checkpoint, const std::string& weight_dtype,
             int64_t max_windows, bool streams_layers) {
            with_progress(nb::none(), [&](const auto& report) {
              new (place) Probe(checkpoint,
                                {.weight_dtype = parse_dtype("weight_dtype", weight_dtype),
                                 .kv_dtype = DType::f32,
                                 .max_batch_size = max_windows,
                                 .on_progress = report},
                                streams_layers);
            });
          },
          "checkpoint"_a, nb::kw_only(), "weight_dtype"_a, "max_windows"_a, "streams_layers"_a)
      .def_prop_ro("info", &Probe::info, nb::rv_policy::copy)
      .def_prop_ro("matrices", list_matrices)
      .def("run", run_probe, "windows"_a, "logits"_a.noconvert(), "watcher"_a);
}

}  // namespace

void bind_predictions(nb::module_& module) {
  bind_logit_reader(module);
  bind_probe(module);
}

}  // namespace plait::python
