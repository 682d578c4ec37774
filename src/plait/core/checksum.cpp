#include "plait/core/checksum.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace plait {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;

template <class Word>
uint64_t word_at(const std::byte* address) {
  Word word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) { return std::rotl(lane + word * kPrime2, 31) * kPrime1; }

}  // namespace

uint64_t Checksum::of(std::string_view bytes) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(bytes)));
  return checksum.value();
}

Checksum::Checksum() : lanes_{kPrime1 + kPrime2, kPrime2, 0, -kPrime1} {}

void Checksum::add_stripes(std::span<const std::byte> stripes) {
  auto [a, b, c, d] = lanes_;
  for (const std::byte* at = stripes.data(); at != stripes.data() + stripes.size(); at += kStripe) {
    a = absorb(a, word_at<uint64_t>(at));
    b = absorb(b, word_at<uint64_t>(at + 8));
    c = absorb(c, word_at<uint64_t>(at + 16));
    d = absorb(d, word_at<uint64_t>(at + 24));
  }
  lanes_ = {a, b, c, d};
}

void Checksum::add(std::span<const std::byte> bytes) {
  const size_t held = length_ % kStripe;
  length_ += bytes.size();
  if (held > 0) {
    const size_t taken = std::min(kStripe - held, bytes.size());
    std::ranges::copy(bytes.first(taken), rest_.begin() + held);
    if (held + taken < kStripe) return;
    add_stripes(rest_);
    bytes = bytes.subspan(taken);
  }
  const size_t whole = bytes.size() / kStripe * kStripe;
  add_stripes(bytes.first(whole));
  std::ranges::copy(bytes.subspan(whole), rest_.begin());
}

uint64_t Checksum::value() const {
  uint64_t hash = kPrime5;
  if (length_ >= kStripe) {
    hash = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) + std::rotl(lanes_[3], 18);
    for (const uint64_t lane : lanes_) hash = (hash ^ absorb(0, lane)) * kPrime1 + kPrime4;
  }
  hash += length_;
  const std::byte* at = rest_.data();
  const std::byte* end = at + length_ % kStripe;
  for (; end - at >= 8; at += 8) hash = std::rotl(hash ^ absorb(0, word_at<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  for (; end - at >= 4; at += 4) hash = std::rotl(hash ^ word_at<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
  for (; at != end; ++at) hash = std::rotl(hash ^ word_at<uint8_t>(at) * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace plait
