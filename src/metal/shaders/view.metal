// What the attention kernels see of a job. These macros describe it:
//   KVX_KEY_FORMAT, KVX_KEY_DIM, KVX_VALUE_FORMAT, KVX_VALUE_DIM    the stored rows
//   KVX_HAS_COPIES, KVX_KEY_COPY_FORMAT, KVX_VALUE_COPY_FORMAT      their exact copies
//   KVX_COMPLETES_COHORTS                                           whether `finish` can store any
//   KVX_ROWS                                                        the most rows in a unit
//   KVX_HALVES                                                      whether matrices are 16-bit
#pragma once

#include "backend/attention_rule.h"
#include "metal/shaders/store.metal"

// No stored code depends on the arithmetic from here on.
#pragma METAL fp contract(fast)

constant bool kHasMask [[function_constant(0)]];
constant bool kHasSoftcap [[function_constant(1)]];
constant bool kHasAlibi [[function_constant(2)]];
static_assert(kMaskOption == 0 && kSoftcapOption == 1 && kAlibiOption == 2, "the indices above");

enum : int32_t {
  kKeyWidth = 32 * chunks_of(KVX_KEY_DIM),
  kValueWidth = 32 * chunks_of(KVX_VALUE_DIM),
  kPartialWidth = kValueWidth + kPartialTail,
};

// Every attention kernel takes the same buffers. Each part has tables, keys and values.
// clang-format off
#define KVX_ATTENTION_ARGUMENTS                          \
  constant AttendArguments& job [[buffer(0)]],           \
  device const Unit* units [[buffer(1)]],                \
  device const Task* tasks [[buffer(2)]],                \
  device float* partials [[buffer(3)]],                  \
  device const uchar* tables [[buffer(4)]],              \
  device uchar* keys [[buffer(5)]],                      \
  device uchar* values [[buffer(6)]],                    \
  device float* key_scales [[buffer(7)]],                \
  device float* value_scales [[buffer(8)]],              \
  device const uchar* copy_tables [[buffer(9)]],         \
  device uchar* key_copies [[buffer(10)]],               \
  device uchar* value_copies [[buffer(11)]],             \
  device const uchar* q [[buffer(12)]],                  \
  device const uchar* mask [[buffer(13)]],               \
  device const uchar* sink_logits [[buffer(14)]],        \
  device uchar* out [[buffer(15)]],                      \
  device uchar* lse [[buffer(16)]],                      \
  device const uchar* new_keys [[buffer(17)]],           \
  device const uchar* new_values [[buffer(18)]],         \
  device const TokenPlace* places [[buffer(19)]],        \
  device const TokenPlace* copy_places [[buffer(20)]],   \
  uint3 position [[threadgroup_position_in_grid]],       \
  uint simd_index [[simdgroup_index_in_threadgroup]],    \
  uint simd_lane [[thread_index_in_simdgroup]]
// clang-format on

// These give a kernel the view of one of a unit's parts, for one KV head. Copies have no scales.
#define KVX_STORED_VIEW(unit, head)                                                          \
  View<KVX_KEY_FORMAT, KVX_VALUE_FORMAT>(job, kStoredPart, unit, head, tables, keys, values, \
                                         key_scales, value_scales, q, mask)
#define KVX_COPIES_VIEW(unit, head)                                                           \
  View<KVX_KEY_COPY_FORMAT, KVX_VALUE_COPY_FORMAT>(job, kCopiesPart, unit, head, copy_tables, \
                                                   key_copies, value_copies, key_scales,      \
                                                   value_scales, q, mask)

// Knowing the range lets the compiler drop tests and signed divisions.
KVX_INLINE int lane_of(uint simd_lane) { return int(simd_lane & 31u); }

// Where a task's partials start. They are [tasks, KV heads, KVX_ROWS, kPartialWidth].
KVX_INLINE int64_t first_partial_of(constant AttendArguments& job, int task, int head) {
  return (int64_t(task) * job.kv_heads + head) * (KVX_ROWS * kPartialWidth);
}

// The caller's mask, as Visibility::term reads it.
struct Mask {
  KVX_INLINE float read(int batch, int row, int head, int column) const {
    if (!kHasMask) return 0.0f;
    const int64_t offset = row_at(*rows, batch, row, head) + column * rows->dim_stride;
    return load_number(buffer + offset, rows->type);
  }

  device const uchar* buffer;
  constant TensorArgument* rows;
};

// One KV head of a unit, in one part: the shared rule, and where its rows and tokens are.
template <typename Keys, typename Values>
class View {
 public:
  typedef Keys KeyFormat;
  typedef Values ValueFormat;
  typedef typename RowOf<Keys>::Type KeyRow;
  typedef typename RowOf<Values>::Type ValueRow;

  KVX_INLINE View(constant AttendArguments& job, int part, device const Unit& unit, int head,
                  device const uchar* tables, device const uchar* keys, device const uchar* values,
                  device const float* key_scales, device const float* value_scales,
                  device const uchar* q, device const uchar* mask)
      : job_(&job),
        part_(&job.parts[part]),
        unit_(&unit),
        span_(&unit.spans[part]),
        head_(head),
        tables_(tables_of(job.parts[part], tables)),
        segment_(tables_.segments + unit.segment),
        keys_(keys),
        values_(values),
        key_scales_(key_scales),
        value_scales_(value_scales),
        q_(q),
        mask_(mask) {}

  // ---- Query rows ----

  KVX_INLINE int rows() const { return unit_->rows; }

  KVX_INLINE QueryRow query_row(int row) const {
    const int members = job_->heads_per_kv_head;
    const int member = unit_->first_member + row;
    const QueryRow result = {unit_->first_query + member / members,
                             head_ * members + member % members};
    return result;
  }

  // Where a query row starts in the buffer of one of the caller's tensors.
  KVX_INLINE int64_t offset_in(constant TensorArgument& tensor, QueryRow row) const {
    return row_at(tensor, segment_->batch, segment_->first + row.query, row.head);
  }

  // Reads a row as the keys are stored, without the scale. A row that the unit lacks is zeros.
  KVX_INLINE void read_query(int row, int lane, thread float* chunks) const {
    if (row >= rows()) {
      KVX_UNROLL
      for (int chunk = 0; chunk < kKeyWidth / 32; ++chunk) chunks[chunk] = 0.0f;
      return;
    }
    read_row<KVX_KEY_DIM>(q_ + offset_in(job_->q, query_row(row)), job_->q, lane, chunks);
    divide_by_balance<Keys, KVX_KEY_DIM>(part_->keys, plane(keys_).frame, head_, lane, chunks);
    if (part_->keys.rotated != 0) rotate_row<KVX_KEY_DIM>(chunks, lane);
  }

  // ---- Tokens ----

  KVX_INLINE device const Span& span() const { return *span_; }

  // Which token is at `place` among the unit's visible ones.
  KVX_INLINE int visible_token(int place) const {
    const Reach reach = {span_->reach.leading, span_->reach.skipped, span_->reach.visible};
    return token_in(reach, place);
  }

  // The token's row in the planes.
  KVX_INLINE int slot(int token) const {
    const Slot found = slot_of(tables_, segment_->first_block, token);
    return int(found.block) * tables_.block_size + int(found.offset);
  }

  KVX_INLINE KeyRow key_row(int slot) const {
    return of_side(stored_row<KVX_KEY_DIM>(Keys(), plane(keys_), part_->keys, slot, head_), false);
  }
  KVX_INLINE ValueRow value_row(int slot) const {
    return of_side(stored_row<KVX_VALUE_DIM>(Values(), plane(values_), part_->values, slot, head_),
                   true);
  }
  KVX_INLINE float key_scale(int slot) const {
    return row_scale<Keys>(key_scales_, part_->keys, slot, head_);
  }
  KVX_INLINE float value_scale(int slot) const {
    return row_scale<Values>(value_scales_, part_->values, slot, head_);
  }
  KVX_INLINE void read_key(int slot, int lane, thread float* chunks) const {
    decode_row<Keys, KVX_KEY_DIM>(plane(keys_), key_scales_, part_->keys, slot, head_, lane,
                                  chunks);
  }
  KVX_INLINE void read_value(int slot, int lane, thread float* chunks) const {
    decode_row<Values, KVX_VALUE_DIM>(plane(values_), value_scales_, part_->values, slot, head_,
                                      lane, chunks);
  }

  // ---- Scores ----

  KVX_INLINE float scale() const { return part_->rule.scale; }

  // Whether all rows see the 32 tokens from `place` on, with terms of 0. Most tiles are so.
  KVX_INLINE bool is_plain_tile(int place, int end) const {
    return place + 32 <= end && visible_token(place) >= span_->plain.begin &&
           visible_token(place + 31) < span_->plain.end;
  }

  KVX_INLINE float term(QueryRow row, int token) const {
    const Visibility visibility(part_->rule, *segment_, tables_);
    const Mask mask = {mask_, &job_->mask};
    return visibility.term(mask, row, token, kHasAlibi ? slope_of(part_->rule, row.head) : 1.0f);
  }

  KVX_INLINE float score(float product, float term) const {
    return kHasSoftcap ? final_score(part_->rule, product, term) : add_term(product, term);
  }

 private:
  // The kernels do not search the segments, so the tables need no count.
  KVX_INLINE static Tables tables_of(constant PartArgument& part, device const uchar* bytes) {
    const Tables tables = {reinterpret_cast<device const PackedSegment*>(bytes),
                           reinterpret_cast<device const int32_t*>(bytes + part.blocks_at),
                           reinterpret_cast<device const int64_t*>(bytes + part.positions_at),
                           0,
                           part.keys.block_size,
                           part.block_shift};
    return tables;
  }

  KVX_INLINE Plane plane(device const uchar* codes) const {
    const Plane result = {codes, frame_of(tables_, *segment_)};
    return result;
  }

  constant AttendArguments* job_;
  constant PartArgument* part_;
  device const Unit* unit_;
  device const Span* span_;
  int head_;
  Tables tables_;
  device const PackedSegment* segment_;
  device const uchar* keys_;
  device const uchar* values_;
  device const float* key_scales_;
  device const float* value_scales_;
  device const uchar* q_;
  device const uchar* mask_;
};
