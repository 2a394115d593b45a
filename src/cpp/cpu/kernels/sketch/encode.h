// Making a block's sketches, which backend/sketches.h describes.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

// A step's byte has 5 bits of exponent and 3 of mantissa. It is below 1.
inline constexpr int kStepShift = 20;
inline constexpr int kStepBias = (127 - 32) << 23;

KVX_INLINE Floats load_steps(const std::byte* at) {
  return from_bits((load_uint8(at) << kStepShift) + kStepBias);
}

// Makes the sketch of one head of one tile.
class SketchEncoder {
 public:
  SketchEncoder(const SummarizeJob& job, const int32_t& block, int head, int tile)
      : job_(job),
        layout_(job.summaries.sketches),
        segment_{.blocks = &block, .frame = job.frame},
        head_(head),
        first_token_(tile * kSketchTokens),
        tokens_(layout_.tokens_in(tile)),
        sketch_(job.summaries.anchors + block * job.summaries.block_bytes +
                head * layout_.head_bytes() + tile * layout_.sketch_bytes()) {}

  void run() {
    std::memset(sketch_, 0, layout_.sketch_bytes());
    for (int first = 0; first < layout_.key_width; first += kChannels) {
      const int channels = std::min(kChannels, layout_.key_width - first);
      read_keys(first, channels);
      for (int i = 0; i < channels; i += kLanes) fit(i, first + i);
      write_codes(first, channels);
    }
    SketchHeader header{.key_scale = write_levels(), .value_scale = write_mean_value()};
    if (!std::isfinite(header.key_scale) || !std::isfinite(header.value_scale)) {
      header.kind = SketchKind::kNotFinite;
    } else if (fold_sum(excess_variance_)[0] < 0) {
      header.kind = SketchKind::kLopsided;
    }
    store(sketch_ + layout_.header_at(), header);
  }

 private:
  // Wider keys are read once for each such part of them, which bounds the stack.
  static constexpr int kChannels = 128;
  // With fewer, normal keys look as lopsided ones do.
  static constexpr int kLeastJudgedTokens = 16;

  // Normal numbers get codes with a variance of 0.8 or more. One key that sets all ranges leaves
  // about 9 / tokens.
  float least_code_variance() const { return 0.1f + 9.6f / tokens_; }

  void read_keys(int first, int channels) {
    RowBuffer row;
    SlotWalk slot(job_.keys, segment_, first_token_);
    for (int token = 0; token < tokens_; ++token, slot.advance()) {
      slot.read(head_, row.values);
      for (int i = 0; i < channels; i += kLanes)
        store(keys_[token] + i, load(row.values + first + i));
    }
  }

  // Replaces a vector of channels with their codes, which cut each channel's range into four. That
  // clips no key, and the keys that stand out are those that matter. The levels are then fitted to
  // the codes by least squares.
  void fit(int column, int channel) {
    Floats greatest = load(keys_[0] + column);
    Floats negated_least = -greatest;
    Floats sum{};
    for (int token = 0; token < tokens_; ++token) {
      const Floats x = load(keys_[token] + column);
      greatest = max(x, greatest);
      negated_least = max(-x, negated_least);
      sum += x;
    }
    const float share = 1.0f / tokens_;
    const Floats mean = sum * share;
    const Floats range = greatest + negated_least;
    const Floats to_codes = 4 / max(range, splat(kLeastScale));
    Floats code_sum{};
    Floats code_squares{};
    Floats products{};
    for (int token = 0; token < tokens_; ++token) {
      const Floats x = load(keys_[token] + column);
      const Ints codes = truncate(confine((x + negated_least) * to_codes, 0, 3));
      const Floats code = to_floats(codes);
      store(keys_[token] + column, codes);
      code_sum += code;
      code_squares += code * code;
      products += code * (x - mean);
    }
    const Floats mean_code = code_sum * share;
    const Floats variance = code_squares * share - mean_code * mean_code;
    const Ints varies = variance > 0;
    const Floats slope = varies ? magnitude(products * share / variance) : Floats{};
    const Floats step =
        (Floats)(((Bits)slope + (1u << kStepShift) / 2) >> kStepShift << kStepShift);
    store(steps_.values + channel, step);
    store(offsets_.values + channel, mean - mean_code * step);
    if (tokens_ < kLeastJudgedTokens) return;
    excess_variance_ += varies ? variance - least_code_variance() : Floats{};
  }

  void write_codes(int first, int channels) const {
    using Four [[gnu::vector_size(16)]] = int32_t;
    constexpr int kHalf = kStripTokens / 2;
    for (int token = 0; token < tokens_; ++token) {
      const int slab = token / kStripTokens * layout_.slabs() + first / kGroupValues;
      std::byte* to = sketch_ + slab * SketchLayout::kSlabBytes + token % kHalf * 4;
      const int shift = token / kHalf % 2 * 2;
      for (int i = 0; i < channels; i += 8, to += 4 * kHalf) {
        const Four joined = load<Four>(keys_[token] + i) | load<Four>(keys_[token] + i + 4) << 4;
        // Each lane's lowest byte goes to its own place in one word.
        const auto bytes = __builtin_shufflevector((Octets)joined, Octets{}, 0, 4, 8, 12);
        store(to, load<uint32_t>(to) | std::bit_cast<uint32_t>(bytes) << shift);
      }
    }
  }

  // Returns their scale. That is a power of 2, so that the steps need no second rounding.
  float write_levels() const {
    const int width = layout_.key_width;
    const float size =
        greatest_magnitude(offsets_.values, width) + greatest_magnitude(steps_.values, width);
    if (!std::isfinite(size)) return NAN;
    const float scale = std::ldexp(2.0f, std::ilogb(std::max(size, kLeastScale)));
    for (int i = 0; i < width; i += kLanes) {
      const Floats step = max(load(steps_.values + i) / scale, from_bits(Ints{} + kStepBias));
      store(sketch_ + layout_.steps_at() + i, to_bytes((as_ints(step) - kStepBias) >> kStepShift));
      store(sketch_ + layout_.offsets_at() + 2 * i, to_float16(load(offsets_.values + i) / scale));
    }
    return scale;
  }

  // Returns its scale.
  float write_mean_value() {
    const int width = layout_.value_width;
    float* const sum = offsets_.values;  // which have been written
    std::fill_n(sum, width, 0.0f);
    RowBuffer row;
    SlotWalk slot(job_.values, segment_, first_token_);
    for (int token = 0; token < tokens_; ++token, slot.advance()) {
      slot.decode(head_, row.values);
      for (int i = 0; i < width; i += kLanes) store(sum + i, load(sum + i) + load(row.values + i));
    }
    const float unit = greatest_magnitude(sum, width) / INT8_MAX;
    for (int i = 0; i < width; i += kLanes) {
      const Ints codes = round_to_even(confine(load(sum + i) / unit, -INT8_MAX, INT8_MAX));
      store(sketch_ + layout_.mean_value_at() + i, to_bytes(codes));
    }
    return unit / tokens_;
  }

  // With this floor, no reciprocal overflows.
  static constexpr float kLeastScale = 1e-30f;

  alignas(64) float keys_[kSketchTokens][kChannels];
  RowBuffer offsets_;
  RowBuffer steps_;
  Floats excess_variance_{};  // of the codes, over the least
  const SummarizeJob& job_;
  const SketchLayout layout_;
  const Segment segment_;
  const int head_;
  const int first_token_;
  const int tokens_;
  std::byte* const sketch_;
};

// Makes the sketches of one head of a full block.
[[gnu::noinline]] inline void make_sketches(const SummarizeJob& job, int32_t block, int head) {
  for (int tile = 0; tile < job.summaries.sketches.tiles; ++tile) {
    SketchEncoder(job, block, head, tile).run();
  }
}

}  // namespace kvx::KVX_ISA
