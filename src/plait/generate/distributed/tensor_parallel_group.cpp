#include "plait/generate/distributed/tensor_parallel_group.h"

#include <algorithm>

#include "plait/backend/backend.h"
#include "plait/backend/interface/device_collectives.h"
#include "plait/comm/communicator_control.h"
#include "plait/core/check.h"

namespace plait {

TensorParallelGroup::TensorParallelGroup(comm::Communicator* comm) {
  if (comm == nullptr || comm->size() == 1) return;
  const comm::CommunicatorControl control(comm_.emplace(comm::CommunicatorControl(*comm).strict_copy()));
  // Ranks meet twice in each layer, and a virtual CPU that has gone idle can take milliseconds to come back.
  control.set_yield_time(std::chrono::milliseconds(50));
  shard_ = {comm_->rank(), comm_->size()};
  on_this_host_ = control.local_size();
  on_these_cpus_ = control.cpu_sharers();
}

std::chrono::duration<double> TensorParallelGroup::timeout() { return comm::CommunicatorControl(comm()).timeout(); }

int TensorParallelGroup::usual_gpu() { return comm_ ? comm::CommunicatorControl(*comm_).usual_gpu() : 0; }

// NCCL takes memory for each kind of call when it is first made, which should be before the cache takes its share.
void TensorParallelGroup::connect_gpus(const Backend& backend) {
  if (!comm_) return;
  on_gpus_ = true;
  const Buffer memory = backend.allocate(shard_.ranks * int64_t{sizeof(int32_t)});
  const comm::Output all(memory.data(), shard_.ranks, DType::int32);
  const comm::CommunicatorControl control(*comm_);
  control.enqueue({comm::Operation::all_reduce, all, all});
  control.enqueue({comm::Operation::gather, all, {all.data, 1, all.dtype}}).wait();
}

// NCCL requires that all ranks record a graph together, and replay those graphs together. But rank 0 has shapes of its
// own, and any rank may discard its graphs. So the shape to repeat includes what every rank says of both.
void TensorParallelGroup::run_step(Shape shape, FunctionRef<void(Shape)> body) {
  if (!on_gpus_) return body(shape);
  struct GraphState {
    bool recurs;
    int64_t shape_hash;
    int64_t discards;
  };
  std::vector<int64_t> common_shape;
  const auto agree = [&] {
    const size_t hash =
        std::hash<std::string_view>()({reinterpret_cast<const char*>(shape.data()), shape.size_bytes()});
    const std::vector<GraphState> states = comm::gather_values(
        comm(), GraphState{!shape.empty(), static_cast<int64_t>(hash), device_collectives().graph_discards()});
    if (!std::ranges::all_of(states, &GraphState::recurs)) return;
    common_shape.assign(shape.begin(), shape.end());
    for (const GraphState& state : states) common_shape.insert(common_shape.end(), {state.shape_hash, state.discards});
  };
  comm::CommunicatorControl(comm()).enqueue_agreed("step", agree, [&] { body(common_shape); }).wait();
}

void TensorParallelGroup::repeat(const Backend& backend, Shape shape, FunctionRef<void()> body) {
  if (!on_gpus_) return backend.repeat(shape, body);
  // If a recording fails, the back end runs the body again without one, which the other ranks would not match.
  bool has_run = false;
  backend.repeat(shape, [&] {
    comm::CommunicatorControl(comm()).check_before_call("step");
    require<Error>(!std::exchange(has_run, true),
                   "a split model's step could not be recorded as a CUDA graph; set PLAIT_CUDA_GRAPHS=0");
    body();
  });
}

int64_t TensorParallelGroup::least(int64_t own) {
  if (comm_) comm_->all_reduce(std::span(&own, 1), ReduceOp::min);
  return own;
}

void TensorParallelGroup::sum(const TensorView& x) {
  const comm::Output all(x.data, x.shape[0] * x.strides[0], x.dtype);
  if (comm_) run({comm::Operation::all_reduce, all, all});
}

void TensorParallelGroup::gather(const TensorView& x) {
  const int64_t count = x.shape[0] * x.strides[0];
  run({comm::Operation::gather, {x.data, shard_.ranks * count, x.dtype}, {x.data, count, x.dtype}});
}

void TensorParallelGroup::run(const comm::Call& call) {
  on_gpus_ ? comm::CommunicatorControl(comm()).launch(call) : comm().run(call);
}

void TensorParallelGroup::leave() {
  if (comm_) comm_->close(/*wait=*/false);
}

void TensorParallelGroup::together(FunctionRef<void()> body) {
  comm_ ? comm::CommunicatorControl(*comm_).guard(body) : body();
}

}  // namespace plait
