// Lists of rows to copy within or into a caller's pools.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvx {

struct RowMove {
  int64_t to;
  int64_t from;
};

// A set of row numbers. It takes time and memory by its own size, not by the pool's.
class RowSet {
 public:
  explicit RowSet(size_t most_rows);

  bool contains(int64_t row) const { return entries_[find(row)] == row; }
  // Returns whether the row is new to the set.
  bool insert(int64_t row);

 private:
  // Returns the entry that holds the row, or the empty one where it belongs.
  size_t find(int64_t row) const;

  std::vector<int64_t> entries_;
};

// Drops each move whose row a later move overwrites. Returns the rows that are written.
RowSet keep_last_moves(std::vector<RowMove>& moves);

}  // namespace kvx
