#pragma once

#include <cstring>
#include <vector>

#include "plait/backend/backend.h"
#include "plait/parallel/parallel.h"

namespace plait::parallel {

/// The format of the record in which a token travels, and how a record becomes a received row. The sender quantises the
/// token, unless smoothing makes the row differ from expert to expert: one plain copy is then smaller than several
/// quantised ones.
class TokenFormat {
 public:
  explicit TokenFormat(const ExchangeOptions& options) : options_(options), backend_(host_backend()) {
    if (!options.smooth) return;
    smooth_.resize(options.smooth.size());
    options_.smooth = TensorView::contiguous(smooth_.data(), DType::f32, {options.num_experts, options.hidden});
    backend_.run({1}, [&] { backend_.widen(options.smooth, options_.smooth); });
  }

  DType dtype() const {
    using enum Quant;
    const Quant quant = options_.quant;
    return quant == none         ? options_.dtype
           : quant == mxfp8_e5m2 ? DType::e5m2
           : quant == mxfp8_e4m3 ? DType::e4m3
                                 : DType::int8;
  }
  DType scale_dtype() const { return dtype() == DType::int8 ? DType::f32 : DType::e8m0; }
  int64_t scales() const {
    return options_.quant == Quant::none ? 0 : dtype() == DType::int8 ? 1 : mx_scales(options_.hidden);
  }
  int64_t row_bytes() const { return options_.hidden * bit_width(dtype()) / 8; }
  int64_t scale_bytes() const { return scales() * bit_width(scale_dtype()) / 8; }
  int64_t plain_bytes() const { return options_.hidden * bit_width(options_.dtype) / 8; }

  /// Whether a record is just the token. Otherwise it is the row, and from the next cache line, its scales.
  bool travels_plain() const { return options_.quant == Quant::none || options_.smooth; }
  int64_t scales_offset() const { return round_up(row_bytes(), kCacheLine); }
  int64_t bytes() const { return travels_plain() ? plain_bytes() : scales_offset() + scale_bytes(); }

  void write(std::byte* record, const std::byte* token) const {
    if (travels_plain()) {
      std::memcpy(record, token, plain_bytes());
    } else {
      quantise(token, {}, record, record + scales_offset());
    }
  }

  void read(const std::byte* record, int64_t expert, std::byte* row, std::byte* scales) const {
    if (options_.smooth) return quantise(record, options_.smooth[expert], row, scales);
    std::memcpy(row, record, row_bytes());
    if (!travels_plain()) std::memcpy(scales, record + scales_offset(), scale_bytes());
  }

 private:
  void quantise(const std::byte* token, const TensorView& smooth, std::byte* row, std::byte* scales) const {
    backend_.quantize_token(
        {.x = TensorView::contiguous(const_cast<std::byte*>(token), options_.dtype, {options_.hidden}),
         .smooth = smooth,
         .out = TensorView::contiguous(row, dtype(), {options_.hidden}),
         .scales = scales,
         .unscaled = options_.quant == Quant::int8_static});
  }

  ExchangeOptions options_;
  const HostBackend& backend_;
  std::vector<float> smooth_;
};

}  // namespace plait::parallel
