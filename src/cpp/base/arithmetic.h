// Integer division that rounds up, for counts that are not negative.
#pragma once

#include <cstdint>

namespace kvx {

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

}  // namespace kvx
