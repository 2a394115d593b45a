#pragma once

#include <cstdint>
#include <vector>

#include "core/checks.h"
#include "core/message.h"

namespace kvx::ops {

struct HostChecks : core::Checks {
  explicit HostChecks(const char* name) : core::Checks{name, {kDLCPU, 0}} {}

  void axes(const char* name, const Tensor& tensor, int count, const char* meaning) const {
    reachable(name, tensor);
    if (tensor.ndim == count) return;
    fail(operation, ": ", name, " has shape ", shape_text(tensor), " but must be ", meaning, ".");
  }

  // A 1-D tensor of indices. `count` is how many it must have, if that is known.
  std::vector<int64_t> list(const char* name, const Tensor& tensor, int64_t count = -1,
                            const char* each = "") const {
    axes(name, tensor, 1, "1-D");
    if (count >= 0 && tensor.shape[0] != count) {
      fail(operation, ": ", name, " has ", tensor.shape[0], " entries but must have ", count,
           ": one for each ", each, ".");
    }
    std::vector<int64_t> values;
    append_integers(name, tensor, values);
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

// A caller's [sequences, blocks] table. Only the entries that are asked for are read.
class CallerTable {
 public:
  CallerTable(const HostChecks& checks, const Tensor& table, int64_t pool_blocks)
      : checks_(checks), table_(table), pool_blocks_(pool_blocks) {
    checks.axes("block_table", table, 2, "(sequences, blocks)");
    checks.integers("block_table", table);
  }

  int64_t sequences() const { return table_.shape[0]; }
  int64_t width() const { return table_.shape[1]; }
  int64_t block(int64_t sequence, int64_t entry) const {
    const int64_t at = sequence * table_.strides[0] + entry * table_.strides[1];
    const int64_t value =
        core::load_integer(table_.bytes() + at * table_.dtype.bytes(), table_.dtype);
    if (value >= 0 && value < pool_blocks_) return value;
    fail<std::out_of_range>(checks_.operation, ": block_table[", sequence, ", ", entry, "] is ",
                            value, " but the pools have ", pool_blocks_,
                            " blocks, counted from 0.");
  }

 private:
  const HostChecks& checks_;
  const Tensor& table_;
  const int64_t pool_blocks_;
};

}  // namespace kvx::ops
