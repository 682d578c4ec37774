#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "elements.h"
#include "plait/comm/bootstrap/launch.h"
#include "plait/comm/bootstrap/rendezvous.h"
#include "plait/comm/collective/call_layout.h"
#include "plait/comm/communicator_control.h"
#include "plait/core/check.h"
#include "transport.h"
#include "waiting.h"

namespace plait::python {
namespace {

using namespace nb::literals;
using namespace comm;
using Counts = std::vector<int64_t>;

Seconds positive(double timeout) {
  require(timeout > 0, "timeout must be above 0 seconds, got ", timeout);
  return Seconds(timeout);
}

void wait_for(const Work& work, double timeout) {
  const Clock::time_point start = Clock::now();
  interruptibly([&] { work.wait(); },
                [&] {
                  if (Clock::now() - start < Seconds(timeout)) return;
                  PyErr_SetString(PyExc_TimeoutError,
                                  concat("the call is still under way after ", timeout, " s").c_str());
                  throw nb::python_error();
                });
}

struct HeldCall : Call {
  HeldCall(std::string_view name, nb::handle output, nb::handle input, std::string_view op, int root)
      : Call{.operation = parse_operation(name), .op = parse_reduce_op(op), .root = root} {
    const auto needs = [](nb::handle array, Holds holds) {
      return !array.is_none() || holds == Holds::own || holds == Holds::all;
    };
    const bool only_one = output.is(input);
    if (needs(output, traits(operation).out) || (only_one && needs(input, traits(operation).in))) {
      out = arrays.output(name, only_one ? "x" : "out", output);
    }
    in = only_one || !needs(input, traits(operation).in) ? Input(out) : arrays.input(name, "x", input);
    if (input.is_none()) in = {nullptr, 0, out.dtype};
    if (output.is_none()) out.dtype = in.dtype;
  }

  HeldArrays arrays;
};

struct HeldMessages {
  using Given = std::vector<std::tuple<nb::handle, int, int64_t>>;

  HeldMessages(const Given& outgoing, const Given& incoming) {
    for (const auto& [array, peer, tag] : outgoing) sends.push_back({arrays.input("send", "x", array), peer, tag});
    for (const auto& [array, peer, tag] : incoming) recvs.push_back({arrays.output("recv", "out", array), peer, tag});
  }

  HeldArrays arrays;
  std::vector<Send> sends;
  std::vector<Recv> recvs;
};

Work start_call(Communicator& self, const HeldCall& call) {
  if (const auto gpu = call.arrays.gpu()) {
    const Stream stream = callers_stream(*gpu);
    return interruptibly([&] { return self.enqueue(call, stream); });
  }
  const WithoutGil released;
  return self.start(call);
}

Work start_messages(Communicator& self, const HeldMessages& batch) {
  if (const auto gpu = batch.arrays.gpu()) {
    const Stream stream = callers_stream(*gpu);
    return interruptibly([&] { return self.enqueue(batch.sends, batch.recvs, stream); });
  }
  const WithoutGil released;
  return self.start(batch.sends, batch.recvs);
}

/// Ends a blocking call on a GPU. As on the host, Ctrl-C makes every rank fail.
void finish_on_gpu(Communicator& self, const Work& work) {
  interruptibly([&] { CommunicatorControl(self).guard([&] { work.wait(); }); });
}

/// The mean seconds of a call, with no Python between one and the next.
template <class Body>
double time_calls(int calls, const Body& body) {
  return interruptibly([&] {
    const Clock::time_point start = Clock::now();
    for (int call = 0; call < calls; ++call) body();
    return Seconds(Clock::now() - start).count() / calls;
  });
}

void bind_calls(nb::module_& module) {
  nb::class_<HeldCall>(module, "Call")
      .def(nb::init<std::string_view, nb::handle, nb::handle, std::string_view, int>(), "operation"_a, "out"_a.none(),
           "x"_a.none(), "op"_a, "root"_a)
      .def("cut_output", [](HeldCall& call, Counts counts,
                            Counts offsets) { call.out_blocks = {std::move(counts), std::move(offsets)}; })
      .def("cut_input", [](HeldCall& call, Counts counts,
                           Counts offsets) { call.in_blocks = {std::move(counts), std::move(offsets)}; })
      .def("cut_both",
           [](HeldCall& call, const Counts& matrix, int rank, int size) {
             static_cast<Call&>(call) = all_to_all_call(call.out, call.in, matrix, rank, size);
           })
      .def("view_as_bf16", [](HeldCall& call) {
        for (DType* dtype : {&call.in.dtype, &call.out.dtype}) *dtype = *dtype == DType::uint16 ? DType::bf16 : *dtype;
      });
  nb::class_<HeldMessages>(module, "Messages").def(nb::init<const HeldMessages::Given&, const HeldMessages::Given&>());

  nb::class_<Work>(module, "Work")
      .def("wait", &wait_for)
      .def("done", &Work::done, nb::call_guard<WithoutGil>())
      .def("source", &Work::source, nb::call_guard<WithoutGil>());

  nb::class_<Plan>(module, "Plan")
      .def("run", [](const Plan& plan) { interruptibly([&] { plan.run(); }); })
      .def("start", &Plan::start, nb::call_guard<WithoutGil>())
      .def("time", [](const Plan& plan, int calls) { return time_calls(calls, [&] { plan.run(); }); });
}

void bind_communicator(nb::module_& module) {
  // Destroying one that is open would wait for its threads while holding the GIL, so Python always closes it first.
  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("hosts", &Communicator::hosts)
      .def_prop_ro("rounds", [](Communicator& self) { return CommunicatorControl(self).finished_rounds(); })
      .def("set_timeout",
           [](Communicator& self, double timeout) { CommunicatorControl(self).set_timeout(positive(timeout)); })
      .def(
          "start_barrier",
          [](Communicator& self, double timeout) { return CommunicatorControl(self).start_barrier(positive(timeout)); },
          nb::call_guard<WithoutGil>())
      .def("run",
           [](Communicator& self, const HeldCall& call) {
             call.arrays.gpu() ? finish_on_gpu(self, start_call(self, call)) : interruptibly([&] { self.run(call); });
           })
      .def("start", start_call)
      .def("time", [](Communicator& self, const HeldCall& call,
                      int calls) { return time_calls(calls, [&] { self.run(call); }); })
      .def(
          "plan",
          [](Communicator& self, HeldCall& call, nb::handle scratch) {
            std::optional<Output> chosen;
            if (!scratch.is_none()) chosen = call.arrays.output("plan", "scratch", scratch);
            require(!call.arrays.gpu(), "plan: the arrays must be on the CPU");
            return interruptibly([&] { return self.plan(call, chosen); });
          },
          "call"_a, "scratch"_a.none())
      .def("exchange",
           [](Communicator& self, const HeldMessages& batch) {
             if (batch.arrays.gpu()) {
               finish_on_gpu(self, start_messages(self, batch));
               return batch.recvs.empty() ? kAnyRank : batch.recvs[0].peer;
             }
             return interruptibly([&] {
               if (batch.sends.empty() && batch.recvs.size() == 1) {
                 return self.recv(batch.recvs[0].out, batch.recvs[0].peer, batch.recvs[0].tag);
               }
               self.batch_send_recv(batch.sends, batch.recvs);
               return kAnyRank;
             });
           })
      .def("start_exchange", start_messages)
      .def("time_exchange",
           [](Communicator& self, const HeldMessages& batch, int calls) {
             return time_calls(calls, [&] { self.batch_send_recv(batch.sends, batch.recvs); });
           })
      .def(
          "split",
          [](Communicator& self, std::optional<int64_t> color, int64_t key) {
            return interruptibly([&] { return self.split(color, key); });
          },
          "color"_a.none(), "key"_a)
      .def("empty",
           [](const Communicator& self, int64_t bytes) {
             auto* array = new SharedArray(self.empty(bytes, DType::uint8));
             const nb::capsule owner(array, [](void* owned) noexcept { delete static_cast<SharedArray*>(owned); });
             return nb::ndarray<nb::numpy, uint8_t>(array->data, {static_cast<size_t>(bytes)}, owner);
           })
      .def("close", [](Communicator& self, bool wait) { interruptibly([&] { self.close(wait); }); })
      .def("abort", &Communicator::abort, nb::call_guard<WithoutGil>());
}

void bind_starting(nb::module_& module) {
  nb::class_<JoinRequest>(module, "CommOptions")
      .def(
          "__init__",
          [](JoinRequest* self, double timeout, std::optional<bool> strict, std::optional<std::string> algorithm,
             std::optional<int64_t> staging_bytes, double local_first_share, std::string failure) {
            new (self) JoinRequest{{Seconds(timeout), strict, std::move(algorithm), staging_bytes, local_first_share},
                                   std::move(failure)};
          },
          "timeout"_a, "strict"_a.none(), "algorithm"_a.none(), "staging_bytes"_a.none(), "local_first_share"_a,
          "failure"_a = "");

  nb::class_<Launch>(module, "Launch")
      .def(nb::new_(&Launch::from_environment))
      .def_prop_ro("is_torchrun", [](const Launch& launch) { return launch.kind == Launch::Kind::torchrun; })
      .def_ro("size", &Launch::size)
      .def_ro("local_size", &Launch::local_size);

  module.def("comm_init", [](const JoinRequest& request) { return interruptibly([&] { return init(request); }); });
  module.def("comm_join", [](std::string_view job, int rank, int size, const JoinRequest& request) {
    return interruptibly([&] { return comm::join(job, rank, size, request); });
  });
  module.def("comm_join_over", [](nb::object network, const JoinRequest& request) {
    std::unique_ptr<Transport> transport = wrap_transport(std::move(network));
    return interruptibly([&] { return comm::join(std::move(transport), request); });
  });
  module.def("element_bytes", [](std::string_view name) {
    const Input one(&name, 1, parse_any_dtype(name));
    check_elements("empty", "the array", one);
    return one.bytes();
  });
  module.def("comm_bind", &comm::bind);
  module.def("comm_resources", [](std::string_view operation, int64_t count, std::string_view dtype, int ranks,
                                  int hosts, const JoinRequest& request) {
    const Resources needs =
        resources(parse_operation(operation), count, parse_any_dtype(dtype), ranks, hosts, request.options);
    return std::tuple(needs.scratch_bytes, needs.staging_bytes, needs.algorithm, needs.steps, needs.chunks,
                      needs.sent_bytes, needs.network_bytes);
  });
}

}  // namespace

void bind_comm(nb::module_& module) {
  bind_transfer(module);
  bind_calls(module);
  bind_communicator(module);
  bind_starting(module);
}

}  // namespace plait::python
