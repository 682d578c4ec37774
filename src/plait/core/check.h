#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "plait/core/error.h"

namespace plait {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ", ", item);
  return text;
}

template <class Failure = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Failure(concat(parts...));
}

/// Throws unless `holds`. The message is put together only then.
template <class Failure = InvalidArgument, class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail<Failure>(parts...);
}

/// Prints as "1.5 GiB".
struct ByteCount {
  int64_t bytes;
};

std::ostream& operator<<(std::ostream& out, ByteCount count);

}  // namespace plait
