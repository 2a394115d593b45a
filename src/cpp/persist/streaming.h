// Tensors between a file and their places in memory, checksummed on the way and with no copy.
#pragma once

#include <span>
#include <vector>

#include "base/file.h"
#include "persist/header.h"

namespace kvx::persist {

// `count` consecutive slots.
struct SlotRun {
  int64_t first, count;
};

// Where one entry's bytes are in memory. With no `data`, they are read only for their checksum.
struct Place {
  std::byte* data = nullptr;
  int64_t slot_bytes = 0;
  std::span<const SlotRun> runs = {};
  DLDevice memory = {kDLCPU, 0};
};

// Each has one place for each entry. This sets the entries' checksums.
void write_entries(File& file, Header& header, std::span<const Place> places);
// This throws SnapshotError if one differs.
void read_entries(const File& file, const Header& header, std::span<const Place> places);

}  // namespace kvx::persist
