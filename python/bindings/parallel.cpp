#include "plait/parallel/parallel.h"

#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "elements.h"
#include "plait/backend/device.h"
#include "plait/parallel/buffer_pool.h"
#include "waiting.h"

namespace plait::python {
namespace {

using namespace parallel;

/// An exchange that holds the tensors of each send until its receive.
struct HeldExchange {
  Arguments read(const nb::dict& values, nb::handle to_dlpack) {
    gpu.reset();
    return {values, to_dlpack, takes_gpus ? &gpu : nullptr};
  }
  /// For the arguments that were read last.
  Stream stream(int threads) const { return gpu ? callers_stream(*gpu) : Stream{threads}; }

  ExpertExchange exchange;
  bool takes_gpus;
  std::optional<int> gpu;
  BufferPool outputs;
  std::optional<Arguments> dispatched;
  std::optional<Arguments> combined;
};

void make_exchange(HeldExchange* place, comm::Communicator& comm, const nb::dict& values, nb::handle to_dlpack) {
  Arguments a(values, to_dlpack);
  const ExchangeOptions options{
      .num_experts = a.value_or<int64_t>("num_experts", 0),
      .hidden = a.value_or<int64_t>("hidden", 0),
      .top_k = a.value_or<int64_t>("top_k", 0),
      .max_tokens = a.value_or<int64_t>("max_tokens", 0),
      .dtype = parse_any_dtype(a.value_or<std::string_view>("dtype", "")),
      .quant = a.choice<Quant>("quant", {"none", "int8", "int8_static", "mxfp8_e5m2", "mxfp8_e4m3"}),
      .smooth = a["smooth"],
      .device = std::string(a.value_or<std::string_view>("device", "cpu"))};
  new (place) HeldExchange{interruptibly([&] { return ExpertExchange(comm, options); }), options.device != "cpu"};
}

void* allocate_with(nb::handle allocate, int64_t bytes) {
  const nb::gil_scoped_acquire acquired;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python has it.
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(allocate(bytes)));
}

void define_matmul(nb::module_& module, const char* name, decltype(all_gather_matmul)* function) {
  module.def(name, [=](comm::Communicator& comm, const nb::dict& values, nb::handle to_dlpack, int threads) {
    Arguments a(values, to_dlpack);
    const Matmul call{a["a"], a["b"], a["out"], a["bias"]};
    interruptibly([&] { function(call, comm, {threads}); });
  });
}

}  // namespace

void bind_parallel(nb::module_& module) {
  define_matmul(module, "matmul_reduce_scatter", matmul_reduce_scatter);
  define_matmul(module, "all_gather_matmul", all_gather_matmul);

  nb::class_<Received>(module, "Received").def("part", [](const Received& self, std::string_view name) {
    const std::array parts{self.rows, self.scales, self.origin, self.ends, self.counts};
    const TensorView& part = parts[place_among(std::array{"rows", "scales", "origin", "ends", "counts"}, name, "part")];
    nb::list shape;
    for (int axis = 0; axis < part.rank; ++axis) shape.append(part.shape[axis]);
    const int64_t bytes = part.size() * bit_width(part.dtype) / 8;
    // The caller has what is on a GPU already, since it allocated that.
    return nb::make_tuple(in_host_memory(part) ? as_bytes(part.data, bytes, self.route) : nb::none(), shape,
                          to_string(part.dtype));
  });

  nb::class_<HeldExchange>(module, "Exchange")
      .def("__init__", make_exchange)
      .def("send_dispatch",
           [](HeldExchange& self, const nb::dict& values, nb::handle to_dlpack, int threads, nb::handle allocate) {
             Arguments a = self.read(values, to_dlpack);
             Dispatch call{a["x"], a["expert_ids"], a["mask"]};
             if (self.takes_gpus) call.allocate = [&](int64_t bytes) { return allocate_with(allocate, bytes); };
             const Stream stream = self.stream(threads);
             interruptibly([&] { self.exchange.send_dispatch(call, stream); });
             self.dispatched = std::move(a);
           })
      .def("receive_dispatch",
           [](HeldExchange& self, int threads) {
             Received received = interruptibly([&] { return self.exchange.receive_dispatch({threads}); });
             self.dispatched.reset();
             return received;
           })
      .def("send_combine",
           [](HeldExchange& self, const Received& received, const nb::dict& values, nb::handle to_dlpack, int threads) {
             Arguments a = self.read(values, to_dlpack);
             const Combine call{a["expert_out"], a["out"], a["weights"], a["shared"]};
             const Stream stream = self.stream(threads);
             interruptibly([&] { self.exchange.send_combine(received, call, stream); });
             self.combined = std::move(a);
           })
      .def("receive_combine",
           [](HeldExchange& self, int threads) {
             interruptibly([&] { self.exchange.receive_combine({threads}); });
             self.combined.reset();
           })
      .def("allocate",
           [](HeldExchange& self, int64_t size) {
             const std::shared_ptr<std::byte> memory = self.outputs.take(size);
             return as_bytes(memory.get(), size, memory);
           })
      .def(
          "abort", [](HeldExchange& self, std::string_view reason) { self.exchange.abort(reason); },
          nb::call_guard<WithoutGil>())
      .def("close", [](HeldExchange& self) { self.exchange.close(); }, nb::call_guard<WithoutGil>());
}

}  // namespace plait::python
