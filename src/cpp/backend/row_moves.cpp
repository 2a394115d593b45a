#include "backend/row_moves.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvx {
namespace {

constexpr int64_t kNoRow = -1;

}  // namespace

RowSet::RowSet(size_t most_rows)
    : entries_(std::bit_ceil(2 * std::max<size_t>(most_rows, 1)), kNoRow) {}

size_t RowSet::find(int64_t row) const {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const int unused_bits = std::countl_zero(entries_.size()) + 1;
  size_t entry = static_cast<uint64_t>(row) * kGoldenRatio >> unused_bits;
  while (entries_[entry] != kNoRow && entries_[entry] != row) {
    entry = (entry + 1) & (entries_.size() - 1);
  }
  return entry;
}

bool RowSet::insert(int64_t row) { return std::exchange(entries_[find(row)], row) != row; }

RowSet keep_last_moves(std::vector<RowMove>& moves) {
  RowSet written(moves.size());
  auto kept = moves.rbegin();
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
    if (written.insert(move->to)) *kept++ = *move;
  }
  moves.erase(moves.begin(), kept.base());
  return written;
}

}  // namespace kvx
