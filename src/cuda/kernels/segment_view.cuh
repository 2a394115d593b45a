// A segment as one block of an attention kernel sees it: the shared rule, and the query rows of the
// block's KV head. Rows go through the query heads that share it, and then through the queries.
#pragma once

#include "backend/attention_rule.h"
#include "cuda/kernels/rows.cuh"

namespace kvx::cuda {

// The caller's mask, as Visibility::term reads it.
struct Mask {
  KVX_INLINE float read(int batch, int row, int head, int column) const {
    return load_number(row_at(rows, batch, row, head) + column * rows.dim_stride, rows.type);
  }

  const TensorArgument& rows;
};

class SegmentView : public Visibility {
 public:
  KVX_INLINE SegmentView(const AttendArguments& job, const PackedSegment& segment)
      : Visibility(job.rule, segment, job.tables), job_(job), segment_(segment) {}

  KVX_INLINE int kv_head() const {
    return segment_.first_query_head / job_.heads_per_kv_head + static_cast<int>(blockIdx.y);
  }
  KVX_INLINE int64_t rows() const { return int64_t{segment_.count} * rows_per_query(); }
  KVX_INLINE QueryRow query_row(int64_t row) const {
    const int first_head =
        segment_.first_query_head + static_cast<int>(blockIdx.y) * job_.heads_per_kv_head;
    return {static_cast<int>(row / rows_per_query()),
            first_head + static_cast<int>(row % rows_per_query())};
  }
  KVX_INLINE uint8_t* row_of(const TensorArgument& rows, QueryRow row) const {
    return row_at(rows, segment_.batch, segment_.first + row.query, row.head);
  }

  KVX_INLINE float term(QueryRow row, int token) const {
    return Visibility::term(Mask{job_.mask}, row, token);
  }

  // A whole warp reads one query, and rotates and scales it as the stored keys need.
  KVX_INLINE void read_query(QueryRow row, float* to) const {
    read_row(row_of(job_.q, row), job_.q.dim_stride, job_.q.type, job_.keys.dim, to);
    divide_by_balance(job_.keys, frame_of(job_.tables, segment_), kv_head(), to);
    if (job_.keys.rotated) rotate_row(to, job_.keys.dim);
    for (int i = lane_index(); i < job_.keys.dim; i += kWarp) to[i] *= job_.rule.scale;
  }

 private:
  KVX_INLINE int rows_per_query() const {
    return segment_.query_heads ? segment_.query_heads : job_.heads_per_kv_head;
  }

  const AttendArguments& job_;
  const PackedSegment& segment_;
};

}  // namespace kvx::cuda
