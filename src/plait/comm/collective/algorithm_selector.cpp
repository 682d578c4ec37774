#include "plait/comm/collective/algorithm_selector.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "plait/comm/transports/transport.h"
#include "plait/core/check.h"
#include "plait/core/integers.h"

namespace plait::comm {
namespace {

constexpr int64_t kChunkUnit = 128;
constexpr int64_t kMaxStaging = 16384 * kMiB;

/// Reads "ring" or "all_reduce=ring,all_to_all=pairwise". A bare name covers the operations that it can run.
auto parse_algorithms(const std::string& text, std::string_view what) {
  decltype(CommSettings::named) named;
  std::istringstream items(text);
  for (std::string item; std::getline(items >> std::ws, item, ',');) {
    const size_t equals = item.find('=');
    const bool bare = equals == std::string::npos;
    const auto algorithm =
        static_cast<Algorithm>(place_among(kAlgorithmNames, bare ? item : item.substr(equals + 1), what));
    if (bare) {
      for (size_t index = 0; index < named.size(); ++index) {
        if (!named[index] && can_run(algorithm, static_cast<Operation>(index))) named[index] = algorithm;
      }
    } else {
      const Operation operation = parse_operation(item.substr(0, equals));
      require(can_run(algorithm, operation), what, ": ", name_of(algorithm), " cannot run ", traits(operation).name);
      named[static_cast<size_t>(operation)] = algorithm;
    }
  }
  return named;
}

int64_t choose_chunk_bytes(const CommSettings& settings, const Topology& topology) {
  const int64_t chunks = int64_t{AlgorithmSelector::kStagingBuffers} * topology.ranks();
  if (settings.staging_bytes) {
    require(*settings.staging_bytes >= chunks * kChunkUnit, "staging_bytes must be at least ", chunks * kChunkUnit,
            " for ", topology.ranks(), " ranks, got ", *settings.staging_bytes);
    // Over a network, one message may fill a staging buffer.
    const int64_t usable = topology.one_host() ? kMaxStaging : AlgorithmSelector::kStagingBuffers * kMaxTransferBytes;
    return std::min(*settings.staging_bytes, usable) / chunks / kChunkUnit * kChunkUnit;
  }
  // On one host, a chunk is read while it is still in its writer's cache. Over a network, it must outweigh the latency.
  const int64_t wanted = topology.one_host() ? 128 * kKiB : kMiB;
  return std::min(wanted, 80 * kMiB / chunks / kChunkUnit * kChunkUnit);
}

}  // namespace

CommSettings::CommSettings(const Options& options)
    : strict(options.strict), staging_bytes(options.staging_bytes), local_first_share(options.local_first_share) {
  require(options.timeout.count() > 0, "timeout must be above 0 seconds, got ", options.timeout.count());
  require(0 <= local_first_share && local_first_share <= 1, "local_first_share must be from 0 to 1, got ",
          local_first_share);
  require(staging_bytes.value_or(0) <= kMaxStaging, "staging_bytes must be at most ", ByteCount{kMaxStaging}, ", got ",
          staging_bytes.value_or(0));
  const char* variable = std::getenv("PLAIT_COMM_ALGORITHM");
  named = options.algorithm ? parse_algorithms(*options.algorithm, "algorithm")
                            : parse_algorithms(variable != nullptr ? variable : "", "PLAIT_COMM_ALGORITHM");
  for (size_t index = 0; index < named.size(); ++index) {
    const Algorithm algorithm = named[index].value_or(Algorithm::mesh);
    require(strict != true || !kTraits[index].reduces || is_strict(algorithm),
            "strict mode needs one_shot or mesh for ", kTraits[index].name, ", got ", name_of(algorithm));
  }
}

std::ostream& operator<<(std::ostream& out, const CommSettings& settings) {
  std::vector<std::string> given;
  for (size_t index = 0; index < settings.named.size(); ++index) {
    if (const auto algorithm = settings.named[index])
      given.push_back(concat(kTraits[index].name, '=', name_of(*algorithm)));
  }
  if (settings.strict) given.push_back(concat("strict=", std::boolalpha, *settings.strict));
  if (settings.staging_bytes) given.push_back(concat("staging_bytes=", *settings.staging_bytes));
  if (settings.local_first_share != Options().local_first_share) {
    given.push_back(concat("local_first_share=", settings.local_first_share));
  }
  return out << (given.empty() ? "the defaults" : plait::join(given));
}

AlgorithmSelector::AlgorithmSelector(const CommSettings& settings, const Topology& topology)
    : settings_(settings),
      ranks_(topology.ranks()),
      one_host_(topology.one_host()),
      even_(topology.even()),
      chunk_bytes_(choose_chunk_bytes(settings, topology)) {}

bool AlgorithmSelector::uses_one_exchange(const Signature& call) const {
  if (!one_host_ || call.count == Signature::kUneven || settings_.named[static_cast<size_t>(call.operation)])
    return false;
  const Traits& kind = traits(call.operation);
  const int64_t bytes = call.count * (bit_width(call.dtype) / 8);
  // In one exchange, every rank reduces every input in full, which repeats work as ranks are added.
  if (kind.reduces && !kind.has_blocks) return bytes <= std::min(8 * kKiB, 2 * kMaxOneExchangeBytes / ranks_);
  return (kind.has_blocks && kind.in != Holds::own ? ranks_ * bytes : bytes) <= kMaxOneExchangeBytes;
}

bool AlgorithmSelector::uses_fused_all_reduce(const Signature& call) const {
  return one_host_ && call.operation == Operation::all_reduce && !settings_.named[static_cast<size_t>(call.operation)];
}

bool AlgorithmSelector::may_use_kernel_copy(const Signature& call) const {
  const Traits& kind = traits(call.operation);
  if (!one_host_ || call.count == 0 || kind.reduces || settings_.named[static_cast<size_t>(call.operation)])
    return false;
  // Staging is the better way to serve several readers of the same bytes.
  return ranks_ == 2 || (call.operation != Operation::broadcast && call.operation != Operation::all_gather);
}

Algorithm AlgorithmSelector::algorithm(const Signature& call) const {
  if (const auto named = settings_.named[static_cast<size_t>(call.operation)]) {
    return has_two_levels(*named) && !even_ ? Algorithm::nhr : *named;
  }
  if (one_host_) return call.operation == Operation::broadcast ? Algorithm::one_shot : Algorithm::mesh;

  constexpr int kFewRanks = 8;  // Messaging each of so few is quicker than further steps.
  const Traits& kind = traits(call.operation);
  const bool few = ranks_ <= kFewRanks;
  const bool small = call.count != Signature::kUneven && call.count * (bit_width(call.dtype) / 8) <= 16 * kKiB;
  if (few && small) return kind.has_blocks ? Algorithm::mesh : Algorithm::one_shot;
  if (call.operation == Operation::all_to_all) return few ? Algorithm::mesh : Algorithm::pairwise;
  if (kind.reduces && settings_.strict == true) return Algorithm::mesh;
  if (kind.rooted() && kind.has_blocks) return small ? Algorithm::nhr : Algorithm::mesh;
  // Not `parallel`: shared memory outruns a network by far, so the fewest bytes on the network win.
  return even_ ? Algorithm::sequential : Algorithm::nhr;
}

int64_t AlgorithmSelector::scratch_bytes(Operation operation, int64_t slice_bytes) const {
  return traits(operation).needs_scratch() ? ranks_ * std::min(chunk_bytes_, round_up(slice_bytes, kCacheLine)) : 0;
}

}  // namespace plait::comm
