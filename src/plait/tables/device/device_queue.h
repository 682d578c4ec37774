#pragma once

#include <vector>

#include "plait/backend/backend.h"
#include "plait/backend/carving.h"
#include "plait/backend/interface/device_tables.h"

namespace plait::tables {

/// A table's streams. Its calls run one after another, whichever streams they come on. Rows move on a side stream.
class DeviceQueue {
 public:
  /// Throws if the device cannot be used.
  DeviceQueue(NamedDevice where, const DeviceTables& kernels);

  const NamedDevice where;
  const Backend& backend;
  const DeviceTables& kernels;

  /// Without `stream.cuda`, it uses a stream of the table's own. It does not wait for the kernels. Inside another call
  /// of `run`, it just calls `body`.
  void run(const Stream& stream, FunctionRef<void()> body);

  // The methods below must be called within `run`.

  /// Queues `body`'s work on the side stream, after the work queued so far.
  void run_aside(FunctionRef<void()> body);
  /// Within `run_aside`, ends the work that `follow_aside` waits for.
  void mark_aside() const { kernels.record_event(aside_done_.get()); }
  /// Holds back the work queued from now on, until the side stream has reached its last mark.
  void follow_aside() const { kernels.follow_event(aside_done_.get()); }
  void await_aside();

  /// Calls `body` on a team of the host's threads, if so many elements are worth one.
  void on_host(int64_t elements, FunctionRef<void()> body) const;

  /// Has `carve(Carver&)` take its arrays from `buffer`, which loses its contents if it has to grow.
  template <class Carve>
  void lay_out(Buffer& buffer, const Carve& carve) const {
    lay_out(buffer, kernels.allocate, carve);
  }
  template <class Carve>
  void lay_out_pinned(Buffer& buffer, const Carve& carve) const {
    lay_out(buffer, kernels.allocate_pinned, carve);
  }

  template <class T>
  void upload(T* destination, std::span<const T> values) const {
    backend.copy(destination, values.data(), values.size_bytes());
  }
  /// Waits for the stream.
  template <class T>
  std::vector<T> download(const T* source, int64_t count) const {
    std::vector<T> values(count);
    backend.read_back(values.data(), source, count * sizeof(T));
    return values;
  }
  TensorView view_of(int64_t* integers, int64_t count) const {
    return TensorView::contiguous(integers, DType::int64, {count}, where.device);
  }

 private:
  static void lay_out(Buffer& buffer, Buffer (*allocate)(int64_t), FunctionRef<void(Carver&)> carve);
  void run_on(void* stream, FunctionRef<void()> body) const { backend.run({0, where.gpu, stream}, body); }

  std::shared_ptr<void> own_stream_;
  std::shared_ptr<void> side_stream_;
  std::shared_ptr<void> call_done_;
  std::shared_ptr<void> aside_may_start_;
  std::shared_ptr<void> aside_done_;
  bool is_running_ = false;
  bool has_work_aside_ = false;
  int threads_ = 0;
};

}  // namespace plait::tables
