#include "plait/ops/checker.h"
#include "plait/parallel/combiner.h"
#include "plait/parallel/dispatcher.h"
#include "plait/parallel/gpu_exchange.h"

namespace plait::parallel {
namespace {

constexpr int64_t kMaxTopK = 16;
constexpr int64_t kMaxSize = int64_t{1} << 20;
constexpr int64_t kMaxRows = INT32_MAX;

void check_options(const ExchangeOptions& options, int ranks) {
  const ops::Checker check("ExpertExchange");
  const auto within = [&](const char* name, int64_t value, int64_t most) {
    check.that(1 <= value && value <= most, name, " must be from 1 to ", most, ", got ", value);
  };
  within("num_experts", options.num_experts, kMaxSize);
  within("hidden", options.hidden, kMaxSize);
  within("top_k", options.top_k, kMaxTopK);
  within("max_tokens", options.max_tokens, std::min(kMaxSize, kMaxRows / options.top_k / ranks));
  check.that(options.num_experts % ranks == 0, "the ", ranks, " ranks must divide num_experts, got ",
             options.num_experts);
  check.that(is_float(options.dtype), "dtype must be f32, bf16 or f16, got ", options.dtype);
  check.that(options.quant <= Quant::mxfp8_e4m3, "quant is not a Quant");
  check("smooth", options.smooth)
      .of_type(DType::f32)
      .of_shape({options.num_experts, options.hidden})
      .contiguous()
      .expect(options.quant == Quant::int8 || options.quant == Quant::int8_static, "go with int8 quantisation");
}

void compare_options(comm::Communicator& comm, const ExchangeOptions& options, Device device) {
  constexpr std::array kQuantNames{"none", "int8", "int8_static", "mxfp8_e5m2", "mxfp8_e4m3"};
  const std::string_view smooth(static_cast<const char*>(options.smooth.data), options.smooth.size() * sizeof(float));
  std::array<char, 192> own{};
  concat("num_experts=", options.num_experts, ", hidden=", options.hidden, ", top_k=", options.top_k,
         ", max_tokens=", options.max_tokens, ", dtype=", options.dtype,
         ", quant=", kQuantNames[static_cast<size_t>(options.quant)],
         options.smooth ? concat(", smooth with hash ", std::hash<std::string_view>()(smooth) % 1'000'000'007) : "",
         " on a ", device_kind(device))
      .copy(own.data(), own.size() - 1);
  const auto all = comm::gather_values(comm, own);
  for (int peer = 0; peer < comm.size(); ++peer) {
    require<comm::CommError>(all[peer] == all[0], "ExpertExchange: the ranks disagree: rank 0 has ", all[0].data(),
                             ", but rank ", peer, " has ", all[peer].data());
  }
}

}  // namespace

class ExpertExchange::Impl {
 public:
  Impl(comm::Communicator own, const ExchangeOptions& options) : comm(std::move(own)) {
    guard("ExpertExchange", [&] {
      check_options(options, comm.size());
      NamedDevice device = parse_device(options.device);
      compare_options(comm, options, device.device);
      if (!find_backend(device.device).shares_host_memory) {
        if (options.device.find(':') == std::string::npos) device.gpu = comm::CommunicatorControl(comm).usual_gpu();
        on_gpu = std::make_unique<GpuExchange>(comm, options, device);
        return;
      }
      context = std::make_unique<ExchangeContext>(comm, options);
      dispatcher = std::make_unique<Dispatcher>(*context);
      combiner = std::make_unique<Combiner>(*context);
    });
  }

  /// Messages under way must end before the windows are freed.
  ~Impl() { comm.close(/*wait=*/false); }

  void guard(std::string_view name, FunctionRef<void()> body) {
    const comm::CommunicatorControl control(comm);
    control.check_before_call(name);
    try {
      control.guard(body);
    } catch (...) {
      control.stop_sends_and_receives();  // The caller may then free its tensors.
      throw;
    }
  }

  comm::Communicator comm;
  std::unique_ptr<GpuExchange> on_gpu;  // Or else the next three.
  std::unique_ptr<ExchangeContext> context;
  std::unique_ptr<Dispatcher> dispatcher;
  std::unique_ptr<Combiner> combiner;
};

ExpertExchange::ExpertExchange(comm::Communicator& comm, const ExchangeOptions& options)
    : impl_(std::make_unique<Impl>(comm::CommunicatorControl(comm).strict_copy(), options)) {}
ExpertExchange::ExpertExchange(ExpertExchange&& other) noexcept = default;
ExpertExchange& ExpertExchange::operator=(ExpertExchange&& other) noexcept = default;
ExpertExchange::~ExpertExchange() = default;

ExpertExchange::Impl& ExpertExchange::impl() const {
  require<Error>(impl_ != nullptr, "this ExpertExchange has been moved from");
  return *impl_;
}

void ExpertExchange::send_dispatch(const Dispatch& call, Stream stream) {
  impl().guard("dispatch", [&] {
    impl_->on_gpu ? impl_->on_gpu->send_dispatch(call, stream) : impl_->dispatcher->send(call, stream);
  });
}

Received ExpertExchange::receive_dispatch(Stream stream) {
  Received received;
  impl().guard("dispatch", [&] {
    received = impl_->on_gpu ? impl_->on_gpu->receive_dispatch() : impl_->dispatcher->receive(stream);
  });
  return received;
}

void ExpertExchange::send_combine(const Received& received, const Combine& call, Stream stream) {
  impl().guard("combine", [&] {
    impl_->on_gpu ? impl_->on_gpu->send_combine(received.route.get(), call, stream)
                  : impl_->combiner->send(received.route, call, stream);
  });
}

void ExpertExchange::receive_combine(Stream stream) {
  impl().guard("combine", [&] { impl_->on_gpu ? impl_->on_gpu->receive_combine() : impl_->combiner->receive(stream); });
}

void ExpertExchange::abort(std::string_view reason) { impl().comm.abort(reason); }
void ExpertExchange::close() { impl().comm.close(/*wait=*/false); }

}  // namespace plait::parallel
