// The limits that docs/limits.md states.
#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace kvx {

inline constexpr int64_t kMaxLayers = 4096;
inline constexpr int64_t kMaxHeads = 4096;
// Kernels keep a row on the stack, and integer dot products of this length cannot overflow.
inline constexpr int64_t kMaxDim = 2048;
inline constexpr int64_t kMaxBlockSize = 65536;
inline constexpr int64_t kMaxTokens = INT32_MAX;
inline constexpr int64_t kMaxBlocks = INT32_MAX;
inline constexpr int64_t kMaxExactTokens = 65536;
inline constexpr int64_t kMaxAnchorSamples = 256;
inline constexpr double kMaxThreshold = 1e9;
inline constexpr double kMaxFrequency = 8;  // of RoPE. More than a whole turn is a mistake.
inline constexpr int64_t kMaxModelIdBytes = 4096;
inline constexpr int64_t kMaxHeaderBytes = 16 << 20;  // of a snapshot

// These bounds of a static scale keep every code times its scale a finite, normal float.
inline constexpr float kLeastScale = 1e-30f;
inline constexpr float kMostScale = 1e30f;

}  // namespace kvx
