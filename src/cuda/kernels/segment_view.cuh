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
  // `head` counts among the segment's KV heads.
  KVX_INLINE SegmentView(const AttendArguments& arguments, const PackedSegment& packed, int head)
      : Visibility(arguments.rule, packed, arguments.tables),
        job(arguments),
        segment(packed),
        head_(head) {}

  KVX_INLINE int kv_head() const {
    return segment.query_heads ? segment.first_query_head / job.heads_per_kv_head : head_;
  }
  KVX_INLINE int rows_per_query() const {
    return segment.query_heads ? segment.query_heads : job.heads_per_kv_head;
  }
  // The unit's last row stands in for those past it.
  KVX_INLINE QueryRow row_in(const Task& task, int index) const {
    const unsigned member = task.first_member + lesser(index, task.rows - 1);
    return {task.first_query + static_cast<int>(member / rows_per_query()),
            first_head() + static_cast<int>(member % rows_per_query())};
  }
  KVX_INLINE QueryRow next_row(QueryRow row) const {
    const bool is_last_head = row.head + 1 == first_head() + rows_per_query();
    return {row.query + is_last_head, is_last_head ? first_head() : row.head + 1};
  }
  KVX_INLINE uint8_t* row_of(const TensorArgument& rows, QueryRow row) const {
    return row_at(rows, segment.batch, segment.first + row.query, row.head);
  }
  KVX_INLINE const uint8_t* frame() const { return frame_of(job.tables, segment); }
  KVX_INLINE Slot slot_of_token(int token) const {
    return slot_of(job.tables, segment.first_block, token);
  }

  KVX_INLINE float term(QueryRow row, int token) const {
    return Visibility::term(Mask{job.mask}, row, token);
  }

  // A whole warp reads one query, and rotates and scales it as the stored keys need.
  KVX_INLINE void read_query(QueryRow row, float* to) const {
    read_row(row_of(job.q, row), job.q.dim_stride, job.q.type, job.keys.dim, to);
    if (is_centred(job.keys)) divide_by_balance(job.keys, frame(), kv_head(), to);
    if (job.keys.rotated) rotate_row(to, job.keys.dim);
    KVX_NO_UNROLL
    for (int i = lane_index(); i < job.keys.dim; i += kWarp) to[i] *= job.rule.scale;
  }

  const AttendArguments& job;
  const PackedSegment& segment;

 private:
  KVX_INLINE int first_head() const {
    return segment.first_query_head + head_ * job.heads_per_kv_head;
  }

  const int head_;
};

}  // namespace kvx::cuda
