// Whole rows between floats, a pool and a caller's tensor: the store and gather kernels.
#pragma once

#include "cpu/kernels/codecs.h"
#include "cpu/kernels/rotation.h"

namespace kvx::KVX_ISA {

struct alignas(64) RowBuffer {
  float values[kMaxDim];
};

// Reads and writes the rows of a caller's tensor, whatever their type and stride.
class RowConverter {
 public:
  RowConverter(const TensorRows& rows, int dim)
      : codec_(row_codec(*plain_format(rows.dtype))),
        dim_(dim),
        item_(rows.dtype.bytes()),
        stride_(dim > 1 ? rows.dim_stride : item_) {}

  // Whether a pool stores these rows byte for byte.
  bool same_bytes(const StoredRows& pool) const {
    return &codec_ == &row_codec(pool.format) && !pool.rotated && stride_ == item_;
  }

  void read(const std::byte* row, float scale, float* values) const {
    if (stride_ == item_) return codec_.decode(row, dim_, scale, values);
    std::byte packed[sizeof(RowBuffer)];
    copy_items(packed, item_, row, stride_);
    codec_.decode(packed, dim_, scale, values);
  }

  void write(const float* values, std::byte* row) const {
    if (stride_ == item_) return codec_.encode(values, dim_, row);
    std::byte packed[sizeof(RowBuffer)];
    codec_.encode(values, dim_, packed);
    copy_items(row, stride_, packed, item_);
  }

 private:
  void copy_items(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step) const {
    for (int i = 0; i < dim_; ++i) {
      if (item_ == 4) {
        std::memcpy(to + i * to_step, from + i * from_step, 4);
      } else {
        std::memcpy(to + i * to_step, from + i * from_step, 2);
      }
    }
  }

  const RowCodec& codec_;
  const int dim_;
  const int64_t item_, stride_;
};

// Walks a sequence's slots in token order. It reads no entry of the table before it is needed.
class SlotWalk {
 public:
  SlotWalk(const StoredRows& pool, const int32_t* blocks, int64_t token)
      : pool_(pool), block_(blocks + token / pool.block_size), offset_(token % pool.block_size) {}

  KVX_INLINE std::byte* codes() const { return pool_.slot_codes(*block_, offset_); }
  KVX_INLINE float* scales() const { return pool_.slot_scales(*block_, offset_); }
  KVX_INLINE void advance() {
    if (++offset_ < pool_.block_size) return;
    offset_ = 0;
    ++block_;
  }

  void decode(int head, float* values) const {
    const float scale = pool_.scales ? scales()[head] : 1;
    row_codec(pool_.format).decode(codes() + head * pool_.head_stride, pool_.dim, scale, values);
  }

  // Changes `values`.
  void encode(int head, float* values) const {
    const RowCodec& codec = row_codec(pool_.format);
    if (pool_.scales) {
      float& scale = scales()[head];
      if (pool_.has_token_scales()) {
        const float greatest = greatest_magnitude(values, padded(pool_.dim));
        scale = token_scale(splat(greatest), codec.greatest_code)[0];
      }
      const Floats divisor = splat(scale);
      for (int i = 0; i < pool_.dim; i += kLanes) store(values + i, load(values + i) / divisor);
    }
    codec.encode(values, pool_.dim, codes() + head * pool_.head_stride);
  }

 private:
  const StoredRows& pool_;
  const int32_t* block_;
  int64_t offset_;
};

template <bool kStore>
void transfer_rows(const StoredRows& pool, const TensorRows& rows, const Segment& segment) {
  const RowConverter tensor(rows, pool.dim);
  const bool same_bytes = tensor.same_bytes(pool);
  const int64_t row_bytes = info(pool.format).row_bytes(pool.dim);
  const bool whole_slots =
      same_bytes && rows.head_stride == row_bytes && pool.head_stride == row_bytes;
  const int heads_at_once = whole_slots ? pool.heads : 1;
  RowBuffer buffer;
  SlotWalk slot(pool, segment.blocks, segment.end - segment.count);
  for (int64_t token = 0; token < segment.count; ++token, slot.advance()) {
    for (int head = 0; head < pool.heads; head += heads_at_once) {
      std::byte* const row = rows.at(segment.batch, segment.first + token, head);
      if (same_bytes) {
        std::byte* const codes = slot.codes() + head * pool.head_stride;
        std::memmove(kStore ? codes : row, kStore ? row : codes, heads_at_once * row_bytes);
        continue;
      }
      kStore ? tensor.read(row, 1, buffer.values) : slot.decode(head, buffer.values);
      if (pool.rotated) rotate_row(buffer.values, pool.dim);
      kStore ? slot.encode(head, buffer.values) : tensor.write(buffer.values, row);
    }
  }
}

// In place, on contiguous rows.
inline void rotate_rows(std::byte* rows, DType dtype, int64_t count, int dim) {
  const RowCodec& codec = row_codec(*plain_format(dtype));
  RowBuffer buffer;
  for (int64_t i = 0; i < count; ++i, rows += dim * dtype.bytes()) {
    codec.decode(rows, dim, 1, buffer.values);
    rotate_row(buffer.values, dim);
    codec.encode(buffer.values, dim, rows);
  }
}

}  // namespace kvx::KVX_ISA
