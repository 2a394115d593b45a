// A caller's tensor, as GPU kernels take it.
// This header compiles as C++, as CUDA and as Metal: see base/portable.h.
#pragma once

#include "base/portable.h"

namespace kvx {

// The tensor is [batch, tokens, heads, dim], with strides in bytes. `Start` says where its first
// element is: a pointer, or an offset in a buffer that the kernel gets separately.
template <class Start>
struct StridedRows {
  Start start;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;
  int32_t type;  // an Element; kAbsent for a tensor that was not given
};

template <class Start>
KVX_INLINE Start row_at(KVX_ARGUMENT StridedRows<Start>& rows, int64_t batch, int64_t token,
                        int64_t head) {
  return rows.start +
         (batch * rows.batch_stride + token * rows.token_stride + head * rows.head_stride);
}

}  // namespace kvx
