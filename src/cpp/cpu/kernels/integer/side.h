// The keys, or the values, of the integer kernel's current tile. It reads every integer format as
//
//   scale[span] * (code - zero) + offset[span] + the sum of multiple * centre
//
// where a token has its own scales, offsets and multiples.
#pragma once

#include "cpu/kernels/integer/loops.h"
#include "cpu/kernels/integer/members.h"

namespace kvx::KVX_ISA {

// The terms above for one format. The headers of a format's groups start with a float16 scale.
struct IntegerFormat {
  bool has_nibbles;
  bool alternates;  // whether a byte holds two neighbours, instead of codes that are 16 apart
  bool has_offsets;
  float zero;
  // A query whose root mean square is fewer of its units than this gets a fine pass. Above that,
  // its rounding adds less error than the format allows.
  float least_query_units;
};

inline const IntegerFormat* integer_format(Format format) {
  static_assert(Q8_0::kFactorAt == 0 && Q4_0::kFactorAt == 0 && Int4::kStepAt == 0);
  static_assert(Int4::kOffsetAt == 2);
  static constexpr IntegerFormat kInt8{false, false, false, 0, 36};
  // A scale for each 32 codes makes q8_0 finer than any query in bytes.
  static constexpr IntegerFormat kQ8_0{false, false, false, 0, 128};
  static constexpr IntegerFormat kQ4_0{true, false, false, Q4_0::kZeroCode, 21};
  static constexpr IntegerFormat kInt4{true, true, true, 7.5f, 21};
  static constexpr IntegerFormat kKv4{true, false, false, Kv4::kZeroCode, 21};
  if (format == Format::kInt8) return &kInt8;
  if (format == Format::kQ8_0) return &kQ8_0;
  if (format == Format::kQ4_0) return &kQ4_0;
  if (format == Format::kInt4) return &kInt4;
  return format == Format::kKv4 ? &kKv4 : nullptr;
}

// A centre that some of the tile's tokens have, and each token's multiple of it.
struct TileCentre {
  alignas(64) float multiples[kSlab];
  const std::byte* values;  // padded to whole slabs
};

class IntegerSide {
 public:
  IntegerSide(const StoredRows& stored, const cpu::Task& task, const StagingLoops& loops,
              Arena& arena)
      : format(*integer_format(stored.format)),
        slabs(static_cast<int>(ceil_div(stored.dim, kSlab))),
        spans(has_group_scales(stored) ? slabs : 1),
        zero(format.zero + loops.code_excess),
        is_in_order(stored.is_centred() || (stored.dim % kSlab == 0 && !format.alternates &&
                                            std::ranges::is_sorted(loops.code_at))),
        stored_(stored),
        task_(task),
        loops_(loops),
        row_bytes_(static_cast<int>(info(stored.format).row_bytes(stored.dim))),
        header_bytes_(info(stored.format).header_bytes),
        slab_bytes_(format.has_nibbles ? kSlab / 2 : kSlab),
        slab_step_(slab_bytes_ + (spans > 1 ? header_bytes_ : 0)),
        channels_(arena.take<int16_t>(is_in_order ? 0 : slabs * kSlab)),
        staged_(arena.take<int32_t>(slabs * loops.slab_words)),
        scales_(arena.take(spans * kSlab)),
        offsets_(arena.take(format.has_offsets ? spans * kSlab : 0)),
        frame_centre_(arena.take<std::byte>(stored.is_centred() ? slabs * kSlab : 0)),
        centres_(arena.take<TileCentre>(most_centres(stored))) {
    if (channels_ && !is_in_order) list_channels();
  }

  // Which channel is at a position of the slabs. Where none is, this gives the row's size. It is
  // not for slabs that are in order.
  int channel_at(int position) const { return channels_[position]; }

  // The lines that staging and one bundle's products ask to have fetched in a tile, at least.
  int prefetch_shares() const { return slabs * (format.has_nibbles ? 12 : 16); }

  // The tile that was ahead becomes current, and `tokens` are ahead, and are listed to be fetched.
  void advance(Range tokens, TilePrefetch& prefetch) {
    std::swap(current_, ahead_);
    const int count = static_cast<int>(tokens.end - tokens.begin);
    ahead_->count = count;
    if (count == 0) return;
    if (stored_.is_scattered) return list_scattered(tokens);
    if (stored_.is_centred()) return list_records(tokens, prefetch);
    list_rows(tokens, prefetch);
    if (stored_.has_token_scales()) list_scales(tokens, prefetch);
    // A short tile repeats its last token.
    std::fill(ahead_->rows + count, ahead_->rows + kSlab, ahead_->rows[count - 1]);
    std::fill(ahead_->scales + count, ahead_->scales + kSlab, ahead_->scales[count - 1]);
  }

  // Readies one of the task's heads in the current tile.
  [[gnu::noinline]] void open(int head, TilePrefetch& prefetch) {
    if (stored_.is_centred()) return stored_.is_scattered ? open_members() : open_records(head);
    const int64_t row = head * stored_.head_stride;
    const int last_slab = row_bytes_ - header_bytes_ - slab_bytes_;
    loops_.stage(current_->rows,
                 {row + header_bytes_, int16_t(slab_step_), int16_t(last_slab), slabs}, staged_,
                 prefetch);
    if (header_bytes_ > 0) return read_headers(row);
    if (!stored_.has_token_scales()) {
      std::fill_n(scales_, kSlab, stored_.scales[task_.first_head + head]);
      return;
    }
    KVX_UNROLL
    for (int t = 0; t < kSlab; t += kLanes)
      store(scales_ + t, words_of(current_->scales + t, head * sizeof(float)));
  }

  // These describe the head that was opened.
  Slabs all_slabs() const { return {words_, slabs, spans > 1 ? 1 : slabs}; }
  const float* scales(int span) const { return scales_ + span * kSlab; }
  const float* offsets(int span) const { return offsets_ + span * kSlab; }
  std::span<const TileCentre> centres() const { return {centres_, centre_count_}; }
  // Whether the scales are known to be finite, and not negative.
  bool has_plain_scales() const { return has_plain_scales_; }

  const IntegerFormat& format;
  const int slabs;
  const int spans;
  const float zero;        // of the staged codes
  const bool is_in_order;  // whether each position of the slabs has the channel of that number

 private:
  struct Tile {
    int count = 0;
    const std::byte* rows[kSlab];  // of the task's first head, as are the scales
    const std::byte* scales[kSlab] = {};
    const uint8_t* records[kSlab / kLeastCohortTokens];  // in place of both, for a centred format
    int32_t slots[kSlab];                                // only if it is scattered
  };

  // Each cohort of a tile has one, and so has the frame.
  static int most_centres(const StoredRows& stored) {
    if (!stored.is_centred()) return 0;
    return stored.is_scattered ? kSlab : kSlab / kLeastCohortTokens + 1;
  }

  static bool has_group_scales(const StoredRows& stored) {
    const FormatInfo& known = info(stored.format);
    return known.header_bytes > 0 && !is_one_group(known.row_shape, stored.dim);
  }

  void list_channels() {
    const int codes = (row_bytes_ - spans * header_bytes_) * kSlab / slab_bytes_;
    for (int slab = 0; slab < slabs; ++slab) {
      const int first = std::min(slab * kSlab, codes - kSlab);
      for (int i = 0; i < kSlab; ++i) {
        const int code = loops_.code_at[i];
        const int channel = first + (format.alternates ? code % 16 * 2 + code / 16 : code);
        // The last slab may overlap the one before it, and end with padding.
        const bool is_own = channel >= slab * kSlab && channel < stored_.dim;
        channels_[slab * kSlab + i] = static_cast<int16_t>(is_own ? channel : stored_.dim);
      }
    }
  }

  // Calls body(first token of the tile, count, block, offset) for each run of consecutive slots.
  template <class Body>
  KVX_INLINE void for_runs(Range tokens, const Body& body) const {
    const int32_t* block = task_.segment->blocks + tokens.begin / stored_.block_size;
    int64_t offset = tokens.begin % stored_.block_size;
    for (int64_t token = tokens.begin; token < tokens.end; ++block, offset = 0) {
      const int run = static_cast<int>(std::min(tokens.end - token, stored_.block_size - offset));
      body(static_cast<int>(token - tokens.begin), run, *block, offset);
      token += run;
    }
  }

  KVX_INLINE void list_rows(Range tokens, TilePrefetch& prefetch) {
    const int64_t first_row = task_.first_head * stored_.head_stride;
    const int64_t task_bytes = (task_.heads - 1) * stored_.head_stride + row_bytes_;
    const int64_t stride = stored_.slot_stride;
    // Consecutive slots are fetched as one range, unless that would mostly be other tasks' heads.
    const bool fetches_runs = stride > 0 && stride <= task_bytes + 64;
    for_runs(tokens, [&](int first, int run, int64_t block, int64_t offset) {
      const std::byte* const row = stored_.slot_codes(block, offset) + first_row;
      for (int t = 0; t < run; ++t) ahead_->rows[first + t] = row + t * stride;
      if (fetches_runs) return prefetch.add(row, (run - 1) * stride + task_bytes);
      for (int t = 0; t < run; ++t) prefetch.add(row + t * stride, task_bytes);
    });
  }

  // A short tile repeats its last token.
  void list_scattered(Range tokens) {
    int32_t* const slots = ahead_->slots;
    const int32_t* const listed = task_.segment->blocks;
    for (int t = 0; t < kSlab; ++t) slots[t] = listed[std::min(tokens.begin + t, tokens.end - 1)];
    if (stored_.is_centred()) return;
    const auto list = [&](const void* first, int64_t stride, const std::byte** rows) {
      for (int t = 0; t < kSlab; ++t)
        rows[t] = static_cast<const std::byte*>(first) + slots[t] * stride;
    };
    list(stored_.codes + task_.first_head * stored_.head_stride, stored_.block_stride,
         ahead_->rows);
    if (!stored_.has_token_scales()) return;
    list(stored_.scales + task_.first_head, stored_.scale_block_stride * sizeof(float),
         ahead_->scales);
  }

  void list_scales(Range tokens, TilePrefetch& prefetch) {
    const int64_t stride = stored_.scale_slot_stride;
    for_runs(tokens, [&](int first, int run, int64_t block, int64_t offset) {
      const float* const scales = stored_.slot_scales(block, offset) + task_.first_head;
      for (int t = 0; t < run; ++t)
        ahead_->scales[first + t] = reinterpret_cast<const std::byte*>(scales + t * stride);
      if (stride < 0 || stride > 16 + task_.heads) {
        for (int t = 0; t < run; ++t)
          prefetch.add(scales + t * stride, task_.heads * sizeof(float));
      } else {
        prefetch.add(scales, ((run - 1) * stride + task_.heads) * sizeof(float));
      }
    });
  }

  // A tile starts at a cohort. A short one repeats its last.
  void list_records(Range tokens, TilePrefetch& prefetch) {
    const Cohorts cohorts = stored_.cohorts;
    for (int i = 0; i < kSlab / cohorts.tokens; ++i) {
      const int64_t token = std::min(tokens.begin + i * cohorts.tokens, tokens.end - 1);
      const int64_t slot = SlotWalk(stored_, *task_.segment, token).slot();
      ahead_->records[i] = stored_.record(slot, task_.first_head);
      prefetch.add(ahead_->records[i], task_.heads * cohorts.record_bytes());
    }
  }

  // Lane i has the four bytes at an offset in row i.
  template <int kCount = kLanes>
  KVX_INLINE static Floats words_of(const std::byte* const* rows, int64_t offset) {
    if constexpr (kCount == 1) {
      return in_register(from_bits(load<int32_t>(rows[0] + offset) - Ints{}));
    } else {
      return shuffle<Blend<kCount / 2, 0>>(words_of<kCount / 2>(rows, offset),
                                           words_of<kCount / 2>(rows + kCount / 2, offset));
    }
  }

  void read_headers(int64_t first) {
    const int64_t end = first + spans * slab_step_;
    const int64_t step = slab_step_;
    const bool has_offsets = format.has_offsets;
    const float zero_code = format.zero;
    for (int t = 0; t < kSlab; t += kLanes) {
      const std::byte* rows[kLanes];
      KVX_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = current_->rows[t + i];
      float* scales = scales_ + t;
      float* offsets = offsets_ + t;
      for (int64_t at = first; at < end; at += step, scales += kSlab) {
        const Bits words = as_bits(words_of(rows, at));
        const Floats scale = from_float16(to_halves(words));
        store(scales, scale);
        if (!has_offsets) continue;
        store(offsets, mul_add(scale, splat(zero_code), from_float16(to_halves(words >> 16))));
        offsets += kSlab;
      }
    }
  }

  KVX_INLINE void open_records(int head) {
    constexpr Cohorts kAfterCodes{.tokens = kSlab};
    const uint8_t* const record = current_->records[0] + head * stored_.cohorts.record_bytes();
    const auto* const headers =
        reinterpret_cast<const std::byte*>(record) + stored_.cohorts.scale_at(0);
    Ints is_special{};
    KVX_UNROLL
    for (int t = 0; t < kSlab; t += kLanes) {
      const Ints stored = (Ints)widen(load<Halves>(headers + kAfterCodes.scale_at(t)));
      const Floats unit = from_bits(Kv4::plain_unit_bits(stored));
      const Floats multiple = to_floats(load_int8(headers + kAfterCodes.multiple_at(t)));
      store(scales_ + t, to_floats(stored & Kv4::kGreatestCount) * unit);
      store(centres_[0].multiples + t, multiple * Kv4::kUnitsPerMultiple * unit);
      is_special |= stored > Kv4::kGreatestPlain;
    }
    centres_[0].values = headers + kAfterCodes.centre_at();
    centre_count_ = 1;
    words_ = reinterpret_cast<const int32_t*>(record);
    has_plain_scales_ =
        stored_.cohorts.tokens == kSlab && current_->count == kSlab && !any(is_special);
    if (!has_plain_scales_) open_mixed_records(head);
  }

  // The same for a tile that is short, has two cohorts, or has rows that are loose or NaN.
  [[gnu::noinline]] void open_mixed_records(int head) {
    const Cohorts cohorts = stored_.cohorts;
    alignas(64) float loose[kSlab];
    Ints has_loose{};
    centre_count_ = 0;
    for (int first = 0; first < kSlab; first += cohorts.tokens) {
      const uint8_t* const record =
          current_->records[first / cohorts.tokens] + head * cohorts.record_bytes();
      const auto* const multiples =
          reinterpret_cast<const std::byte*>(record) + cohorts.multiple_at(0);
      float* const own = centres_[centre_count_].multiples;
      std::fill_n(own, kSlab, 0.0f);
      Ints has_own{};
      for (int member = 0; member < cohorts.tokens; member += kLanes) {
        const int t = first + member;
        const Ints stored = (Ints)widen(load<Halves>(record + cohorts.scale_at(member)));
        const Ints is_held = VectorGroup::lane_numbers() < float(current_->count - t);
        const Floats unit = is_held ? from_bits(Kv4::unit_bits(stored)) : Floats{};
        const Floats multiple =
            to_floats(load_int8(multiples + member)) * Kv4::kUnitsPerMultiple * unit;
        const Ints is_loose = stored >= Kv4::kLooseBit;
        store(scales_ + t, to_floats(stored & Kv4::kGreatestCount) * unit);
        store(own + t, is_loose ? Floats{} : multiple);
        store(loose + t, is_loose ? multiple : Floats{});
        has_own |= is_held & ~is_loose;
        has_loose |= is_held & is_loose;
      }
      if (any(has_own)) centres_[centre_count_++].values = multiples + cohorts.tokens;
      if (cohorts.tokens < kSlab) stage_half(record, first);
    }
    if (!any(has_loose)) return;
    TileCentre& centre = centres_[centre_count_++];
    std::copy_n(loose, kSlab, centre.multiples);
    centre.values = read_frame_centre(head);
  }

  const std::byte* read_frame_centre(int head) const {
    const uint8_t* const frame = task_.segment->frame.data();
    std::memset(frame_centre_, 0, slabs * kSlab);
    std::memcpy(frame_centre_, frame + stored_.cohorts.frame_centre_at(task_.first_head + head),
                stored_.dim);
    return frame_centre_;
  }

  // The same for a scattered tile, whose task has one head. Neighbours may share a centre.
  [[gnu::noinline]] void open_members() {
    const Cohorts cohorts = stored_.cohorts;
    Kv4::Row rows[kSlab];
    for (int t = 0; t < kSlab; ++t) {
      rows[t] = Kv4::row_in(stored_.record(0, 0), cohorts, task_.segment->frame.data(),
                            current_->slots[t], task_.first_head);
    }
    (cohorts.of_values ? stage_value_members : stage_key_members)(rows, cohorts, staged_);
    centre_count_ = 0;
    for (int t = 0; t < kSlab; ++t) {
      const Kv4::Row& row = rows[t];
      if (t == 0 || row.centre != rows[t - 1].centre) {
        const std::byte* const values =
            row.is_loose ? read_frame_centre(0) : reinterpret_cast<const std::byte*>(row.centre);
        centres_[centre_count_++] = {.multiples = {}, .values = values};
        prefetch(values, stored_.dim);
      }
      scales_[t] = row.scale;
      centres_[centre_count_ - 1].multiples[t] = row.multiple;
    }
  }

  // Copies the codes of a cohort of 16 to the tile's tokens from `first` on.
  void stage_half(const uint8_t* record, int first) {
    constexpr int kStepWords = kLeastCohortTokens;
    const Cohorts cohorts = stored_.cohorts;
    const int apart = cohorts.of_values ? kStepWords : kSlab;
    int32_t* to = staged_ + (cohorts.of_values ? first * 4 : first);
    for (int slab = 0; slab < slabs; ++slab, to += loops_.slab_words) {
      for (int step = 0; step < 4; ++step, record += sizeof(int32_t) * kStepWords) {
        std::memcpy(to + step * apart, record, sizeof(int32_t) * kStepWords);
      }
    }
    words_ = staged_;
  }

  const StoredRows& stored_;
  const cpu::Task& task_;
  const StagingLoops& loops_;
  const int row_bytes_;
  const int header_bytes_;
  const int slab_bytes_;
  const int slab_step_;
  int16_t* const channels_;
  int32_t* const staged_;
  float* const scales_;
  float* const offsets_;
  std::byte* const frame_centre_;
  TileCentre* const centres_;
  const int32_t* words_ = staged_;  // or a whole cohort's, where they are
  size_t centre_count_ = 0;
  bool has_plain_scales_ = false;
  Tile tiles_[2];
  Tile* current_ = tiles_;
  Tile* ahead_ = tiles_ + 1;
};

}  // namespace kvx::KVX_ISA
