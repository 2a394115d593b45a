// The store and gather kernels, which move whole rows between a caller's tensor and the planes by
// way of floats.
#pragma once

#include "cpu/kernels/centred.h"

namespace kvx::KVX_ISA {

// Reads and writes the rows of a caller's tensor, whatever their type and stride.
class RowConverter {
 public:
  RowConverter(const TensorRows& rows, int dim)
      : codec_(row_codec(*plain_format(rows.dtype))),
        dim_(dim),
        item_bytes_(rows.dtype.bytes()),
        stride_(dim > 1 ? rows.dim_stride : item_bytes_) {}

  // Whether `stored` holds these rows byte for byte.
  bool same_bytes(const StoredRows& stored) const {
    return &codec_ == &row_codec(stored.format) && !stored.rotated && stride_ == item_bytes_;
  }

  // Writes the row times `scale` to `values`, padded with zeros.
  void read(const std::byte* row, float scale, float* values) const {
    if (stride_ == item_bytes_) return codec_.decode(row, dim_, scale, values);
    std::byte packed[sizeof(RowBuffer)];
    copy_items(packed, item_bytes_, row, stride_);
    codec_.decode(packed, dim_, scale, values);
  }

  void write(const float* values, std::byte* row) const {
    if (stride_ == item_bytes_) return codec_.encode(values, dim_, row);
    std::byte packed[sizeof(RowBuffer)];
    codec_.encode(values, dim_, packed);
    copy_items(row, stride_, packed, item_bytes_);
  }

 private:
  void copy_items(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step) const {
    for (int i = 0; i < dim_; ++i) {
      if (item_bytes_ == 4) {
        std::memcpy(to + i * to_step, from + i * from_step, 4);
      } else {
        std::memcpy(to + i * to_step, from + i * from_step, 2);
      }
    }
  }

  const RowCodec& codec_;
  const int dim_;
  const int64_t item_bytes_;
  const int64_t stride_;  // between a row's items, in bytes
};

// Walks a sequence's slots in token order. It reads no entry of the table before it is needed.
class SlotWalk {
 public:
  SlotWalk(const StoredRows& stored, const Segment& segment, int64_t token)
      : stored_(stored),
        frame_(segment.frame),
        block_(segment.blocks + token / stored.block_size),
        offset_(token % stored.block_size) {}

  KVX_INLINE int64_t slot() const { return *block_ * stored_.block_size + offset_; }
  KVX_INLINE std::byte* codes() const { return stored_.slot_codes(*block_, offset_); }
  KVX_INLINE float* scales() const { return stored_.slot_scales(*block_, offset_); }
  KVX_INLINE void advance() {
    if (++offset_ < stored_.block_size) return;
    offset_ = 0;
    ++block_;
  }

  // Gives the values that the row stands for.
  void read(int head, float* values) const {
    decode(head, values);
    if (stored_.rotated) rotate_row(values, stored_.dim);
    if (stored_.is_centred()) CentredHead(stored_, frame_, head).apply_balance<true>(values);
  }

  // The row stays balanced and rotated, if it was stored so.
  void decode(int head, float* values) const {
    if (stored_.is_centred()) return CentredHead(stored_, frame_, head).decode(slot(), values);
    const float scale = stored_.scales ? scales()[head] : 1;
    row_codec(stored_.format)
        .decode(codes() + head * stored_.head_stride, stored_.dim, scale, values);
  }

  // Stores a row that is already rotated if need be. It divides `values` by their scale in place.
  void encode(int head, float* values) const {
    const RowCodec& codec = row_codec(stored_.format);
    if (stored_.scales) {
      float& scale = scales()[head];
      if (stored_.has_token_scales()) {
        const float greatest = greatest_magnitude(values, padded(stored_.dim));
        scale = token_scale(splat(greatest), codec.greatest_code)[0];
      }
      const Floats divisor = splat(scale);
      for (int i = 0; i < stored_.dim; i += kLanes) store(values + i, load(values + i) / divisor);
    }
    codec.encode(values, stored_.dim, codes() + head * stored_.head_stride);
  }

 private:
  const StoredRows& stored_;
  const Frame frame_;
  const int32_t* block_;
  int64_t offset_;
};

// Stores one head of a segment's tokens [first, first + count), which are of one cohort.
inline void store_cohort(const StoredRows& stored, const TensorRows& rows, const Segment& segment,
                         int64_t first, int count, int head) {
  const RowConverter tensor(rows, stored.dim);
  const CentredHead target(stored, segment.frame, head);
  const int64_t slot = SlotWalk(stored, segment, segment.end - segment.count + first).slot();
  RowBuffer row;
  RowBuffer centre;
  const auto read = [&](int member) {
    tensor.read(rows.at(segment.batch, segment.first + first + member, head), 1, row.values);
    for (int i = 0; i < stored.dim; i += kLanes)
      store(row.values + i, Kv4::admit(load(row.values + i)));
  };
  const bool is_whole = count == stored.cohorts.tokens;
  if (is_whole) {
    std::fill_n(centre.values, padded(stored.dim), 0.0f);
    for (int member = 0; member < count; ++member) {
      read(member);
      for (int i = 0; i < stored.dim; i += kLanes) {
        store(centre.values + i,
              load(centre.values + i) + Kv4::share_of_centre(load(row.values + i)));
      }
    }
    target.make_centre(centre.values, stored.record(slot, head) + stored.cohorts.centre_at());
  } else {
    target.read_frame_centre(centre.values);
  }
  for (int member = 0; member < count; ++member) {
    read(member);
    target.prepare(row.values);
    target.encode(slot + member, row.values, centre.values, !is_whole);
  }
}

inline void store_centred(const StoredRows& stored, const TensorRows& rows,
                          const Segment& segment) {
  for (int64_t first = 0; first < segment.count;) {
    const int member = stored.cohorts.member_of(segment.end - segment.count + first);
    const int count =
        static_cast<int>(std::min<int64_t>(stored.cohorts.tokens - member, segment.count - first));
    for (int head = 0; head < stored.heads; ++head) {
      store_cohort(stored, rows, segment, first, count, head);
    }
    first += count;
  }
}

// Stores a segment's rows or, without kStore, gathers them.
template <bool kStore>
void transfer_rows(const StoredRows& stored, const TensorRows& rows, const Segment& segment) {
  if (kStore && stored.is_centred()) return store_centred(stored, rows, segment);
  const RowConverter tensor(rows, stored.dim);
  const bool same_bytes = tensor.same_bytes(stored);
  const int64_t row_size = info(stored.format).row_bytes(stored.dim);
  const bool whole_slots =
      same_bytes && rows.head_stride == row_size && stored.head_stride == row_size;
  const int heads_at_once = whole_slots ? stored.heads : 1;
  RowBuffer buffer;
  SlotWalk slot(stored, segment, segment.end - segment.count);
  for (int64_t token = 0; token < segment.count; ++token, slot.advance()) {
    for (int head = 0; head < stored.heads; head += heads_at_once) {
      std::byte* const row = rows.at(segment.batch, segment.first + token, head);
      if (same_bytes) {
        std::byte* const codes = slot.codes() + head * stored.head_stride;
        std::memmove(kStore ? codes : row, kStore ? row : codes, heads_at_once * row_size);
        continue;
      }
      if constexpr (kStore) {
        tensor.read(row, 1, buffer.values);
        if (stored.rotated) rotate_row(buffer.values, stored.dim);
        slot.encode(head, buffer.values);
      } else {
        slot.read(head, buffer.values);
        tensor.write(buffer.values, row);
      }
    }
  }
}

// Rotates contiguous rows in place.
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
