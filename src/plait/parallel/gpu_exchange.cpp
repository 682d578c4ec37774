#include "plait/parallel/gpu_exchange.h"

#include <numeric>

#include "plait/backend/interface/device_collectives.h"

namespace plait::parallel {
namespace {

/// What the rank of a pair's expert is told about it.
struct SentPair {
  int32_t token;
  int32_t k;
  int32_t record;  // Among those from the sender to this rank.
};

const int32_t* indices_in(const Buffer& buffer) { return reinterpret_cast<const int32_t*>(buffer.data()); }

int64_t total_of(std::span<const int64_t> counts) { return std::reduce(counts.begin(), counts.end()); }

/// An all-to-all of items of `item_bytes`, which are counted for each rank.
comm::Call all_to_all_of(void* out, const void* in, int64_t item_bytes, std::vector<int64_t> sent,
                         std::vector<int64_t> received) {
  for (int64_t& count : sent) count *= item_bytes;
  for (int64_t& count : received) count *= item_bytes;
  return {.operation = comm::Operation::all_to_all,
          .out = {out, total_of(received), DType::uint8},
          .in = {in, total_of(sent), DType::uint8},
          .out_blocks = {std::move(received)},
          .in_blocks = {std::move(sent)}};
}

}  // namespace

GpuExchange::GpuExchange(comm::Communicator& comm, const ExchangeOptions& options, NamedDevice device)
    : comm_(comm), options_(options), backend_(find_backend(device.device)), gpu_(device.gpu) {
  backend_.run({.gpu = gpu_}, [&] {
    // An empty call connects the GPUs, so that any fault in that shows now.
    comm::CommunicatorControl(comm_).enqueue({comm::Operation::all_to_all}).wait();
    if (!options.smooth) return;
    const TensorView own = options.smooth.slice(0, comm_.rank() * local_experts_, local_experts_);
    smooth_ = backend_.allocate(own.size() * int64_t{sizeof(float)});
    backend_.copy(smooth_.data(), own.data, smooth_.size());
  });
}

ops::Checker GpuExchange::checker_for(std::string_view operation, const char* name, const TensorView& first,
                                      Stream stream) const {
  require(first.device == backend_.device && stream.gpu == gpu_, operation, ": ", name, " must be on cuda:", gpu_,
          " like the exchange, got it on ", in_host_memory(first) ? "the CPU" : concat("cuda:", stream.gpu));
  return {operation, first, stream};
}

void GpuExchange::send_dispatch(const Dispatch& call, Stream stream) {
  const ops::Checker check = checker_for("dispatch", "x", call.x, stream);
  check.that(!dispatching_, "the last one has not been received yet");
  check.that(static_cast<bool>(call.allocate), "allocate is needed on a GPU");
  const Records records = exchange_pairs(start_route(check, call, options_, serial_, ++round_));
  const int64_t rows = std::ssize(records.of_row);
  received_.rows = TensorView::contiguous(call.allocate(rows * format_.row_bytes()), format_.dtype(),
                                          {rows, options_.hidden}, backend_.device);
  if (format_.scales() > 0) {
    received_.scales = TensorView::contiguous(call.allocate(rows * format_.scale_bytes()), format_.scale_dtype(),
                                              {rows, format_.scales()}, backend_.device);
  }
  check.launch(0, [&](const Backend&) {
    const Buffer packed = pack(call.x, records.sent_tokens);
    unpack(all_to_all(packed, record_bytes_, records.sent, records.received, dispatching_), records);
  });
}

Received GpuExchange::receive_dispatch() {
  require(dispatching_.has_value(), "dispatch: nothing has been sent");
  std::exchange(dispatching_, {}).value().wait();
  return std::exchange(received_, {});
}

/// Completes the route, and sets all of `received_` that is on the host.
GpuExchange::Records GpuExchange::exchange_pairs(const std::shared_ptr<Route>& shared) {
  Route& route = *shared;
  std::vector<std::vector<int32_t>> tokens_to(ranks_);
  std::vector<SentPair> sent_pairs(route.first_slots.back());
  for (int64_t pair = 0; pair < std::ssize(route.experts); ++pair) {
    if (route.experts[pair] < 0) continue;
    const auto token = static_cast<int32_t>(pair / options_.top_k);
    std::vector<int32_t>& tokens = tokens_to[route.experts[pair] / local_experts_];
    if (tokens.empty() || tokens.back() != token) tokens.push_back(token);
    sent_pairs[route.slots[pair]] = {token, static_cast<int32_t>(pair % options_.top_k),
                                     static_cast<int32_t>(tokens.size() - 1)};
  }

  // Each rank hears how many pairs each of its experts gets, and then in how many records.
  Records records;
  std::vector<int64_t> sent_counts;
  std::vector<int64_t> pairs_sent;
  for (int peer = 0; peer < ranks_; ++peer) {
    for (int64_t expert = peer * local_experts_; expert < (peer + 1) * local_experts_; ++expert)
      sent_counts.push_back(route.first_slots[expert + 1] - route.first_slots[expert]);
    sent_counts.push_back(records.sent.emplace_back(std::ssize(tokens_to[peer])));
    pairs_sent.push_back(pairs_to(route, peer));
    records.sent_tokens.insert(records.sent_tokens.end(), tokens_to[peer].begin(), tokens_to[peer].end());
  }
  std::vector<int64_t> counts(sent_counts.size());
  comm_.all_to_all(counts, sent_counts);
  const auto counts_from = [&](int source) { return &counts[source * (local_experts_ + 1)]; };
  std::vector<int64_t> pairs_received;
  for (int source = 0; source < ranks_; ++source) {
    pairs_received.push_back(std::reduce(counts_from(source), counts_from(source) + local_experts_));
    records.received.push_back(counts_from(source)[local_experts_]);
  }
  std::vector<SentPair> pairs(total_of(pairs_received));
  comm_.run(all_to_all_of(pairs.data(), sent_pairs.data(), sizeof(SentPair), pairs_sent, pairs_received));

  route.bounds = {0};
  route.counts.resize(local_experts_);
  for (int32_t expert = 0; expert < local_experts_; ++expert) {
    for (int source = 0; source < ranks_; ++source) {
      route.bounds.push_back(static_cast<int32_t>(route.bounds.back() + counts_from(source)[expert]));
      route.counts[expert] += counts_from(source)[expert];
    }
    records.expert_of_row.resize(route.bounds.back(), expert);
  }
  received_ = received_by(shared);
  records.of_row.resize(pairs.size());
  auto next = pairs.begin();
  for (int32_t source = 0, first_record = 0; source < ranks_; first_record += records.received[source++]) {
    for (const int64_t row : rows_from(route, source)) {
      records.of_row[row] = first_record + next->record;
      std::ranges::copy(std::array{source, next->token, next->k}, &route.origin[3 * row]);
      ++next;
    }
  }
  return records;
}

Buffer GpuExchange::pack(const TensorView& x, std::span<const int32_t> tokens) const {
  const int64_t count = std::ssize(tokens);
  const Buffer indices = upload(tokens);
  Buffer records = backend_.allocate(count * record_bytes_);
  if (format_.travels_plain()) {
    device_collectives().gather_tokens({x, indices_in(indices), part_of(records, count, 0, x.dtype, x.width())});
  } else {
    device_collectives().quantize_rows(
        {.x = x,
         .rows = indices_in(indices),
         .out = part_of(records, count, 0, format_.dtype(), x.width()),
         .scales = part_of(records, count, format_.scales_offset(), format_.scale_dtype(), format_.scales()),
         .unscaled = options_.quant == Quant::int8_static});
  }
  return records;
}

void GpuExchange::unpack(const Buffer& arrived, const Records& records) const {
  const DeviceCollectives& device = device_collectives();
  const int64_t count = total_of(records.received);
  const Buffer indices = upload(records.of_row);
  if (options_.smooth) {
    const Buffer experts = upload(records.expert_of_row);
    return device.quantize_rows({.x = part_of(arrived, count, 0, options_.dtype, options_.hidden),
                                 .rows = indices_in(indices),
                                 .out = received_.rows,
                                 .scales = received_.scales,
                                 .smooth = TensorView::contiguous(smooth_.data(), DType::f32,
                                                                  {local_experts_, options_.hidden}, backend_.device),
                                 .smooth_rows = indices_in(experts),
                                 .unscaled = options_.quant == Quant::int8_static});
  }
  const auto copy = [&](int64_t offset, const TensorView& out) {
    device.gather_tokens({part_of(arrived, count, offset, out.dtype, out.width()), indices_in(indices), out});
  };
  copy(0, received_.rows);
  if (received_.scales) copy(format_.scales_offset(), received_.scales);
}

void GpuExchange::send_combine(const Route* route, const Combine& call, Stream stream) {
  const ops::Checker check = checker_for("combine", "expert_out", call.expert_out, stream);
  check.that(!combining_, "the last one has not been received yet");
  check_combine(check, route, call, options_, serial_);
  const std::vector<int64_t> rounds = comm::gather_values(comm_, route->round);
  std::vector<int32_t> sent_rows;
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  for (int peer = 0; peer < ranks_; ++peer) {
    compare_rounds(*route, comm_.rank(), peer, rounds[peer]);
    const std::vector<int32_t> rows = rows_from(*route, peer);
    sent_rows.insert(sent_rows.end(), rows.begin(), rows.end());
    sent.push_back(std::ssize(rows));
    received.push_back(pairs_to(*route, peer));
  }
  check.launch(0, [&](const Backend&) {
    const auto plain_rows = [&](const Buffer& memory, int64_t count) {
      return TensorView::contiguous(memory.data(), options_.dtype, {count, options_.hidden}, backend_.device);
    };
    const Buffer indices = upload(sent_rows);
    const Buffer slots = upload(route->slots);
    const Buffer packed = backend_.allocate(total_of(sent) * format_.plain_bytes());
    device_collectives().gather_tokens({call.expert_out, indices_in(indices), plain_rows(packed, total_of(sent))});
    // The results arrive in the order of their slots.
    const Buffer results = all_to_all(packed, format_.plain_bytes(), sent, received, combining_);
    if (call.out.size() == 0) return;
    backend_.moe_unpermute({.rows = plain_rows(results, total_of(received)),
                            .row_of = TensorView::contiguous(slots.data(), DType::int32,
                                                             {call.out.shape[0], options_.top_k}, backend_.device),
                            .out = call.out,
                            .weights = call.weights,
                            .skip1 = call.shared});
  });
}

void GpuExchange::receive_combine() {
  require(combining_.has_value(), "combine: nothing has been sent");
  std::exchange(combining_, {}).value().wait();
}

Buffer GpuExchange::all_to_all(const Buffer& rows, int64_t row_bytes, std::vector<int64_t> sent,
                               std::vector<int64_t> received, std::optional<comm::Work>& work) const {
  Buffer arrived = backend_.allocate(total_of(received) * row_bytes);
  work = comm::CommunicatorControl(comm_).enqueue(
      all_to_all_of(arrived.data(), rows.data(), row_bytes, std::move(sent), std::move(received)));
  return arrived;
}

Buffer GpuExchange::upload(std::span<const int32_t> indices) const {
  Buffer uploaded = backend_.allocate(static_cast<int64_t>(indices.size_bytes()));
  backend_.copy(uploaded.data(), indices.data(), uploaded.size());
  return uploaded;
}

TensorView GpuExchange::part_of(const Buffer& records, int64_t count, int64_t offset, DType dtype,
                                int64_t width) const {
  const int64_t stride = record_bytes_ * 8 / bit_width(dtype);
  return TensorView::contiguous(records.data() + offset, dtype, {count, stride}, backend_.device).slice(1, 0, width);
}

int64_t GpuExchange::pairs_to(const Route& route, int peer) const {
  return route.first_slots[(peer + 1) * local_experts_] - route.first_slots[peer * local_experts_];
}

std::vector<int32_t> GpuExchange::rows_from(const Route& route, int source) const {
  std::vector<int32_t> rows;
  for (int64_t run = source; run < options_.num_experts; run += ranks_) {
    for (int32_t row = route.bounds[run]; row < route.bounds[run + 1]; ++row) rows.push_back(row);
  }
  return rows;
}

}  // namespace plait::parallel
