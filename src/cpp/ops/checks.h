#pragma once

#include <algorithm>
#include <cstdint>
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

struct OpChecks : Checks {
  OpChecks(const char* name, Device& runner)
      : Checks{name, runner.id()}, operations(*runner.operations()) {}

  Operations& operations;

  void pool(const char* name, const Tensor& tensor) const {
    resident(name, tensor);
    writable(name, tensor);
  }

  void axes(const char* name, const Tensor& tensor, int count, const char* meaning) const {
    reachable(name, tensor);
    if (tensor.ndim == count) return;
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but must be ", meaning, ".");
  }

  // A 1-D tensor of indices. `count` is how many it must have, if that is known.
  void indices(const char* name, const Tensor& tensor, int64_t count = -1,
               const char* each = "") const {
    axes(name, tensor, 1, "1-D");
    if (count >= 0 && tensor.shape[0] != count) {
      fail(operation, ": ", name, " has ", tensor.shape[0], " entries but must have ", count,
           ": one for each ", each, ".");
    }
    integers(name, tensor);
  }

  // Those of such a tensor on the host, or of none.
  std::vector<int64_t> list(const char* name, const Tensor* tensor) const {
    std::vector<int64_t> values;
    if (tensor) append_integers(name, *tensor, values);
    return values;
  }

  // Returns entry `place` of `name`, which must be from 0 to below `size`.
  int64_t index(const char* name, int64_t place, int64_t value, int64_t size,
                const char* things) const {
    if (value >= 0 && value < size) return value;
    fail<std::out_of_range>(operation, ": ", name, "[", place, "] is ", value, " but there are ",
                            size, " ", things, ", counted from 0.");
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
