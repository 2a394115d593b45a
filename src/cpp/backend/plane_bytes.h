// The host's access to planes that may be in a GPU's own memory. The manager must be synchronized.
#pragma once

#include <cstring>

#include "backend/device.h"

namespace kvx {

inline void read_plane(DLDevice memory, void* to, const void* plane, int64_t bytes) {
  if (bytes == 0) return;
  if (is_streamed(memory)) return streamed(memory).read_bytes(to, plane, bytes);
  std::memcpy(to, plane, bytes);
}

inline void write_plane(DLDevice memory, void* plane, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  if (is_streamed(memory)) return streamed(memory).write_bytes(plane, from, bytes);
  std::memcpy(plane, from, bytes);
}

}  // namespace kvx
