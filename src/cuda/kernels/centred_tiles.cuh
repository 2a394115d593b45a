// How tuned decoding reads kv4. A tile is one cohort of 32 tokens. row_tiles.cuh describes the
// members.
//
// A word of a record has four channels of a key, or one channel of four values, and again those 16
// channels on. So its nibbles are a lane's operands as they lie.
#pragma once

#include "cuda/kernels/row_tiles.cuh"

namespace kvx::cuda {

template <int Dim>
class CentredTiles {
 public:
  static constexpr DecodeShape kShape{Dim, 4};
  static constexpr int kDim = Dim;
  static constexpr int kTokens = kMostCohortTokens;
  using Operands = Halves<Float16>;
  using Numbers = float[kTokens / 4];

  KVX_INLINE CentredTiles(const TaskView& view, float* scratch)
      : view_(view), head_(view.kv_head()), reach_(view.whole_reach()), factors_(scratch) {}

  // It is widened to whole cohorts. The rule hides the tokens that this adds.
  KVX_INLINE Reach reach() const {
    const int leading = (reach_.leading + kTokens - 1) / kTokens * kTokens;
    const int skipped = greater((reach_.leading + reach_.skipped) / kTokens * kTokens - leading, 0);
    return {leading, skipped, reach_.visible + reach_.skipped - skipped};
  }

  KVX_INLINE static int token(int i) {
    return i / 4 * 16 + 4 * lane_in_quad() + i % 2 * 2 + i / 2 % 2;
  }
  KVX_INLINE static int key_channel(int i) { return RowTiles<Int8, Dim>::key_channel(i); }
  KVX_INLINE static int value_channel(int matrix, int half) {
    return matrix / 2 * 32 + 2 * quad_index() + matrix % 2 + 16 * half;
  }

  KVX_INLINE void locate(const Stretch& stretch, int left) {
    slot_ = view_.slot_of_token(stretch.token(left, 0));
  }

  KVX_INLINE void fetch(uint8_t* stage) const {
    const Cohorts cohorts{kTokens, view_.job.keys.heads, Dim};
    const int own = 16 * lane_index();
    const int64_t start = cohorts.record_at(slot_number(view_.job.keys, slot_), head_) + own;
    KVX_UNROLL
    for (int side = 0; side < 2; ++side) {
      const uint8_t* const from = (side ? view_.job.values : view_.job.keys).codes + start;
      KVX_UNROLL
      for (int at = 0; at < kRecordBytes; at += 16 * kWarp) {
        uint8_t* const to = stage + side * kRecordBytes + at;
        if (at + own < kRecordBytes)
          start_copy<16>(to + (at < kCodeBytes ? mix(own) : own), from + at);
      }
    }
  }

  template <class Queries>
  KVX_INLINE void meet(const Queries& queries) {
    frame_product_ = centre_product(frame_centre(view_.job.keys), queries);
  }

  // Each lane works out the factors of one token for all the others.
  KVX_INLINE void open(const uint8_t* stage, const Stretch& stretch, int left) {
    stage_ = stage;
    const int own = stretch.token(left, 0) + lane_index();
    // The bytes of any other may stand for NaN.
    const bool is_held =
        lane_index() < left && (own < reach_.leading || own >= reach_.leading + reach_.skipped);
    float* const factors = factors_ + lane_index();
    stage_factors(stage, is_held, factors + kKeyFactors * kTokens);
    const float unit =
        stage_factors(stage + kRecordBytes, is_held, factors + kValueFactors * kTokens);
    factors[kValueLog * kTokens] = log_of_scale(unit * (Kv4::kGreatestCount + 1));
    __syncwarp();
  }

  KVX_INLINE void read_keys(int first_token, int first_channel, uint32_t (&keys)[2][2][2]) const {
    const int at = record(0).code_at(first_token + 2 * quad_index(), 4 * lane_in_quad());
    const uint2 words = load<uint2>(stage_ + record(0).code_at(0, first_channel) + mix(at));
    KVX_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Pairs low = widen_low_nibbles(half ? words.y : words.x);
      const Pairs high = widen_high_nibbles(half ? words.y : words.x);
      keys[half][0][0] = low.even;
      keys[half][0][1] = low.odd;
      keys[half][1][0] = high.even;
      keys[half][1][1] = high.odd;
    }
  }

  KVX_INLINE void read_values(int first_token, int first_channel, uint32_t (&values)[2][4]) const {
    const int at = record(1).code_at(first_token + 4 * lane_in_quad(), 2 * quad_index());
    const uint2 words =
        load<uint2>(stage_ + kRecordBytes + record(1).code_at(0, first_channel) + mix(at));
    KVX_UNROLL
    for (int matrix = 0; matrix < 2; ++matrix) {
      const Pairs low = widen_low_nibbles(matrix ? words.y : words.x);
      const Pairs high = widen_high_nibbles(matrix ? words.y : words.x);
      values[matrix][0] = low.even;
      values[matrix][1] = high.even;
      values[matrix][2] = low.odd;
      values[matrix][3] = high.odd;
    }
  }

  template <class Queries>
  KVX_INLINE void scale_products(Numbers& products, const Queries& queries, float unit) const {
    const float of_centre = centre_product(stage_ + record(0).centre_at(), queries);
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      float product = products[i] * factor(kKeyFactors + kScale, i);
      product = fmaf(of_centre, factor(kKeyFactors + kOfCentre, i), product);
      products[i] = fmaf(frame_product_, factor(kKeyFactors + kOfFrame, i), product) * unit;
    }
  }

  KVX_INLINE float least_reference(float score, int i) const {
    return score + factor(kValueLog, i);
  }

  KVX_INLINE void scale_weights(Numbers& weights, float keep) {
    float of_centre = 0.0f;
    frame_weight_ *= keep;
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      of_centre = fmaf(weights[i], factor(kValueFactors + kOfCentre, i), of_centre);
      frame_weight_ = fmaf(weights[i], factor(kValueFactors + kOfFrame, i), frame_weight_);
      weights[i] *= factor(kValueFactors + kScale, i);
    }
    Operands::split(of_centre, 0.0f, centre_weight_);
  }

  // A pair has a channel of each of the two matrices, and a weight of 0 picks one. The product adds
  // up the weights of a quad's lanes.
  KVX_INLINE void add_centre(int first_channel, float (&sums)[2][4]) const {
    const uint8_t* const centre =
        stage_ + kRecordBytes + record(1).centre_at() + first_channel + 2 * quad_index();
    const Pairs pairs =
        widen(Int8{}, __byte_perm(load_uint16(centre), load_uint16(centre + 16), 0x5140));
    const uint32_t a[4] = {pairs.even, pairs.odd, pairs.even, pairs.odd};
    Operands::multiply(sums[0], a, centre_weight_[0], centre_weight_[1]);
    Operands::multiply(sums[1], a, centre_weight_[0] << 16, centre_weight_[1] << 16);
  }

  KVX_INLINE void add_frame_centre(float (&sums)[Dim / 16][4]) const {
    if (!__any_sync(kAllLanes, frame_weight_ != 0.0f)) return;
    const float2 weights = for_sums(sum_of_lanes<1, 4>(frame_weight_));
    const uint8_t* const centre = frame_centre(view_.job.values);
    KVX_UNROLL
    for (int at = 0; at < Dim / 4; ++at) {
      const auto value = static_cast<int8_t>(centre[value_channel(at / 4, at % 4 / 2)]);
      sums[at / 4][at % 4] = fmaf(value, at % 2 ? weights.y : weights.x, sums[at / 4][at % 4]);
    }
  }

 private:
  // The lists of factors. A row is a multiple of its codes, plus one of either centre.
  enum { kScale, kOfCentre, kOfFrame, kKeyFactors = 0, kValueFactors = 3, kValueLog = 6 };
  static_assert(kValueLog + 1 == DecodeShape::kCentredFactors);

  static KVX_CONSTEXPR Cohorts record(int of_values) { return {kTokens, 1, Dim, of_values}; }
  static constexpr int kRecordBytes = kShape.side_bytes();
  static constexpr int kCodeBytes = Dim * kTokens / 2;

  // Where a byte of a slab is in shared memory, so that the lanes of a load meet no bank twice.
  KVX_INLINE static int mix(int offset) { return offset ^ (offset >> 7 << 5); }

  KVX_INLINE const uint8_t* frame_centre(const StoredArgument& stored) const {
    return view_.frame() + stored.cohorts.frame_centre_at(head_);
  }

  // Returns the row's unit.
  KVX_INLINE static float stage_factors(const uint8_t* bytes, bool is_held, float* factors) {
    const int stored = is_held ? load_uint16(bytes + record(0).scale_at(lane_index())) : 0;
    const float unit = as_float(Kv4::unit_bits(stored));
    const auto count = static_cast<int8_t>(bytes[record(0).multiple_at(lane_index())]);
    const float multiple = count * Kv4::kUnitsPerMultiple * unit;
    const bool is_loose = stored >= Kv4::kLooseBit;
    factors[kScale * kTokens] = (stored & Kv4::kGreatestCount) * unit;
    factors[kOfCentre * kTokens] = is_loose ? 0.0f : multiple;
    factors[kOfFrame * kTokens] = is_loose ? multiple : 0.0f;
    return unit;
  }

  KVX_INLINE float factor(int list, int i) const {
    const float4 four = load<float4>(factors_ + list * kTokens + token(i & ~3));
    const float in_order[4] = {four.x, four.z, four.y, four.w};
    return in_order[i % 4];
  }

  template <class Queries>
  KVX_INLINE static float centre_product(const uint8_t* centre, const Queries& queries) {
    float products[4] = {};
    KVX_UNROLL
    for (int step = 0; step < Dim / 16; ++step) {
      const Pairs pairs = widen(Int8{}, load_uint32(centre + 16 * step + 4 * lane_in_quad()));
      queries.multiply(products, step, pairs.even, pairs.odd);
    }
    return products[0] + products[2];
  }

  const TaskView& view_;
  const int head_;
  const Reach reach_;
  float* const factors_;
  Slot slot_ = {};
  const uint8_t* stage_ = nullptr;
  float frame_product_ = 0.0f;  // of the lane's query and the frame's centre
  float frame_weight_ = 0.0f;   // the lane's part of that centre's weight in its row
  uint32_t centre_weight_[Operands::kParts] = {};
};

}  // namespace kvx::cuda
