// What kvx throws besides std::invalid_argument, std::out_of_range and std::bad_alloc.
// A call that throws has changed nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>

#include "kvx/export.h"

namespace kvx {

// A tensor has an element type that the call does not take.
struct KVX_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The memory limit, the system or the disk has no room for more tokens.
struct KVX_API CacheFullError : std::runtime_error {
  using std::runtime_error::runtime_error;

  // The further blocks that the call asked for. It is empty if other memory was refused.
  std::optional<int64_t> needed_bytes;
  // What the limit leaves, with unused prefixes evicted. It is empty unless the limit has refused.
  std::optional<int64_t> available_bytes;
};

// A snapshot cannot be written or read, is damaged, or does not fit the cache.
struct KVX_API SnapshotError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A device is absent or failed, or a tensor is on another one.
struct KVX_API DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace kvx
