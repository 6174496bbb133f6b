#pragma once

#include <stdexcept>

namespace duplexrt {

// Validates a caller's arguments. Unlike assert, it is active in release builds.
template <class Error = std::invalid_argument>
void require(bool condition, const char* message) {
  if (!condition) throw Error(message);
}

}  // namespace duplexrt
