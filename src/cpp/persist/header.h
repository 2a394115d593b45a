// The start of a snapshot: a safetensors header that carries its own checksum and its tensors'.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "kvx/tensor.h"

namespace kvx::persist {

// One tensor of the file.
struct Entry {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;
  int64_t begin = 0;  // in bytes, from the end of the header
  int64_t end = 0;
  uint64_t checksum = 0;
};

// The tensor with a caller's state. Only a file of version 2 has it.
inline constexpr char kStateName[] = "state";

struct Header {
  std::map<std::string, std::string> metadata;
  std::vector<Entry> entries;  // in the order of their bytes
  int64_t data_start = 0;      // set by read_header
};

// The length of the result does not depend on the checksums.
std::string encode_header(const Header& header);
// Throws SnapshotError with the cause alone. The entries of the result cover the rest of the file.
Header read_header(const File& file);

// Quotes and shortens text from a file, to make it fit for a message.
std::string shown_text(const std::string& words);

}  // namespace kvx::persist
