// Which channels RoPE turns together. This compiles as C++, as CUDA and as Metal.
#pragma once

#include "base/portable.h"

namespace kvx {

struct RopePairs {
  int32_t count;
  int32_t interleaved;
};

// A channel of a turned row is its own value times the pair's cosine, plus `sign` times its
// partner's times the sine.
struct PairedChannel {
  int pair;
  int partner;
  float sign;
};

// The channel must be below twice the count of pairs.
KVX_INLINE PairedChannel paired(RopePairs pairs, int channel) {
  const bool is_interleaved = pairs.interleaved != 0;
  const bool is_second = is_interleaved ? (channel & 1) != 0 : channel >= pairs.count;
  const int distance = is_interleaved ? 1 : pairs.count;
  const int first = is_second ? channel - distance : channel;
  const PairedChannel result = {is_interleaved ? first / 2 : first,
                                is_second ? first : first + distance, is_second ? 1.0f : -1.0f};
  return result;
}

}  // namespace kvx
