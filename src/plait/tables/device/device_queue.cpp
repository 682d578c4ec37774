#include "plait/tables/device/device_queue.h"

#include <cmath>

#include "plait/ops/checker.h"

namespace plait::tables {

DeviceQueue::DeviceQueue(NamedDevice where, const DeviceTables& kernels)
    : where(where), backend(find_backend(where.device)), kernels(kernels) {
  run_on(nullptr, [&] {
    own_stream_ = kernels.make_stream();
    side_stream_ = kernels.make_stream();
    for (auto* event : {&call_done_, &aside_may_start_, &aside_done_}) *event = kernels.make_event();
  });
}

void DeviceQueue::run(const Stream& stream, FunctionRef<void()> body) {
  if (is_running_) return body();
  run_on(stream.cuda.value_or(own_stream_.get()), [&] {
    kernels.refuse_capture();
    kernels.follow_event(call_done_.get());
    threads_ = stream.threads;
    is_running_ = true;
    std::exception_ptr failure;
    try {
      body();
    } catch (...) {
      failure = std::current_exception();
    }
    is_running_ = false;
    kernels.record_event(call_done_.get());
    if (failure) std::rethrow_exception(failure);
  });
}

void DeviceQueue::run_aside(FunctionRef<void()> body) {
  kernels.record_event(aside_may_start_.get());
  has_work_aside_ = true;
  run_on(side_stream_.get(), [&] {
    kernels.follow_event(aside_may_start_.get());
    body();
  });
}

void DeviceQueue::await_aside() {
  if (has_work_aside_) run_on(side_stream_.get(), [&] { kernels.await_stream(); });
  has_work_aside_ = false;
}

void DeviceQueue::on_host(int64_t elements, FunctionRef<void()> body) const {
  // One thread or all: a team of another size would have to end or start threads, which takes longer than a step.
  constexpr int64_t kElementsWorthATeam = 1 << 17;
  ops::launch({elements < kElementsWorthATeam ? 1 : threads_}, HUGE_VAL, [&](const HostBackend&) { body(); });
}

void DeviceQueue::lay_out(Buffer& buffer, Buffer (*allocate)(int64_t), FunctionRef<void(Carver&)> carve) {
  Carver measure;
  carve(measure);
  Carver carver(ensure_capacity<std::byte>(buffer, measure.bytes(), allocate));
  carve(carver);
}

}  // namespace plait::tables
