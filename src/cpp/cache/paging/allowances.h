// How far a cache may pass its memory_limit. Blocks may fill the limit to the last byte, so all
// else that it holds lives on these allowances. Together they stay well within the documented 5% +
// 16 MB, as thread stacks, small results and the callers' own objects are not counted.
#pragma once

#include <cstdint>

namespace kvx::core {

// For bookkeeping, exact copies and the kernels' workspace.
constexpr int64_t overhead_allowance(int64_t limit) { return (5 << 20) + limit / 40; }
// For memory that holds nothing. The larger it is, the more rarely it has to be given back.
constexpr int64_t waste_allowance(int64_t limit) { return (3 << 20) + limit / 64; }
// For the error of an estimate of that waste.
constexpr int64_t estimate_allowance(int64_t limit) { return (1 << 20) + limit / 256; }

}  // namespace kvx::core
