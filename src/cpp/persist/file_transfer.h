// Moves a snapshot's tensors between its file and memory, with their checksums made on the way.
#pragma once

#include <span>

#include "base/file.h"
#include "base/host_tensor.h"
#include "persist/header.h"

namespace kvx::persist {

// `count` consecutive slots.
struct SlotRun {
  int64_t first;
  int64_t count;
};

// Where one tensor's bytes are in memory. With no `data`, they are read only for their checksum.
struct TensorPlace {
  std::byte* data = nullptr;
  int64_t slot_bytes = 0;
  std::span<const SlotRun> runs = {};
  DLDevice memory = kHost;
};

// Both take one place for each of the header's entries. Writing sets the entries' checksums, and
// reading throws SnapshotError if one differs.
void write_entries(File& file, Header& header, std::span<const TensorPlace> places);
void read_entries(const File& file, const Header& header, std::span<const TensorPlace> places);

}  // namespace kvx::persist
