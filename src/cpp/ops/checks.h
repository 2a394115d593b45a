#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/checks.h"
#include "backend/devices.h"
#include "base/message.h"

namespace kvx::ops {

// An operation runs on the device of its `leading` tensor if that has operations, else on the host.
inline Device& device_for(const Tensor* leading) {
  if (!leading || !has_backend(leading->device)) return host_device();
  Device& device = get_device(leading->device);
  return device.operations() ? device : host_device();
}

// The name of an entry of a list, such as "pools[2]".
inline std::string entry_name(const char* list, size_t index) {
  return std::string(list) + "[" + std::to_string(index) + "]";
}

// The further checks that operations on a caller's pools need.
struct OpChecks : Checks {
  OpChecks(const char* name, const Device& runner) : Checks{name, runner.id()} {}

  // Checks a pool that the operation writes.
  void pool(const char* name, const Tensor& tensor) const {
    resident(name, tensor);
    writable(name, tensor);
  }

  void axes(const char* name, const Tensor& tensor, int count, const char* meaning) const {
    reachable(name, tensor);
    if (tensor.ndim == count) return;
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but must be ", meaning, ".");
  }

  // Checks a 1-D tensor of indices.
  void indices(const char* name, const Tensor& tensor) const {
    axes(name, tensor, 1, "1-D");
    integers(name, tensor);
  }
  // Checks one that must have an index for each of `count` things, such as a "request".
  void indices(const char* name, const Tensor& tensor, int64_t count, const char* thing) const {
    axes(name, tensor, 1, "1-D");
    if (tensor.shape[0] != count) {
      fail(operation, ": ", name, " has ", tensor.shape[0], " entries but must have ", count,
           ": one for each ", thing, ".");
    }
    integers(name, tensor);
  }

  // Returns the indices of such a tensor on the host, or none for null.
  std::vector<int64_t> read_indices(const char* name, const Tensor* tensor) const {
    std::vector<int64_t> values;
    if (tensor) append_integers(name, *tensor, values);
    return values;
  }

  // Returns values[entry], which must name one of `count` things.
  int64_t checked_index(const char* name, std::span<const int64_t> values, int64_t entry,
                        int64_t count, const char* things) const {
    if (values[entry] >= 0 && values[entry] < count) return values[entry];
    fail<std::out_of_range>(operation, ": ", name, "[", entry, "] is ", values[entry],
                            " but there are ", count, " ", things, ", counted from 0.");
  }
};

// If any of an operation's indices is on a GPU, the kernels check them all.
inline bool all_on_host(std::initializer_list<const Tensor*> indices) {
  return std::ranges::all_of(indices,
                             [](const Tensor* given) { return !given || is_host(given->device); });
}

// A caller's [sequences, blocks] table. Only the entries that are asked for are read.
class CallerTable {
 public:
  CallerTable(const OpChecks& checks, const Tensor& table, int64_t pool_blocks)
      : checks_(checks), table_(table), pool_blocks_(pool_blocks) {
    checks.axes("block_table", table, 2, "(sequences, blocks)");
    checks.integers("block_table", table);
  }

  int64_t sequences() const { return table_.shape[0]; }
  int64_t width() const { return table_.shape[1]; }
  int64_t block(int64_t sequence, int64_t entry) const {
    const int64_t at = sequence * table_.strides[0] + entry * table_.strides[1];
    const int64_t value = load_integer(table_.bytes() + at * table_.dtype.bytes(), table_.dtype);
    if (value >= 0 && value < pool_blocks_) return value;
    fail<std::out_of_range>(checks_.operation, ": block_table[", sequence, ", ", entry, "] is ",
                            value, " but the pools have ", pool_blocks_,
                            " blocks, counted from 0.");
  }

 private:
  const OpChecks& checks_;
  const Tensor& table_;
  const int64_t pool_blocks_;
};

}  // namespace kvx::ops
