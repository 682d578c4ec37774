#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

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

/// The index of `given` in `names`. `what` is for the error, which lists them.
template <class Range>
size_t place_among(const Range& names, std::string_view given, std::string_view what) {
  size_t place = 0;
  for (const auto& name : names) {
    if (name == given) return place;
    ++place;
  }
  fail(what, " must be one of ", join(names), "; got \"", given, '"');
}

/// Prints as "1.5 GiB".
struct ByteCount {
  int64_t bytes;
};

std::ostream& operator<<(std::ostream& out, ByteCount count);

}  // namespace plait
