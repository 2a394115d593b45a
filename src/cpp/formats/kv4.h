// kv4: a value is its scale times (its code - 7.5), plus a multiple of a centre. Codes are from
// 0 to 15, and cohorts.h says where the bytes are.
//
// The centre is that of the row's cohort or, for a *loose* row, that of its sequence's frame. A
// loose row needs nothing of its neighbours, so it can be stored alone and moved to any slot.
//
// Before it is encoded, a row is rounded to float16, multiplied by the frame's balance and rotated.
#pragma once

#include "formats/codec.h"
#include "formats/cohorts.h"

namespace KVX_CODEC_NAMESPACE {

struct Kv4 {
  KVX_FORMAT_NAMES("kv4", "")
  KVX_CONSTANT Element kCodeType = kU8;
  KVX_CONSTANT RowShape kRowShape = RowShape::kCohorts;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = kGroupValues / 2;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = true;
  KVX_CONSTANT bool kKeepsExactTokens = true;

  KVX_CONSTANT float kZeroCode = 7.5f;

  // A stored scale has a flag for a loose row, 6 bits of exponent, and a count of 9 bits. The
  // exponent gives a *unit*, of which the scale is that count and the centre's factor 4 times the
  // multiple. So the scale can be fitted to the codes without moving the centre.
  KVX_CONSTANT int kLooseBit = 1 << 15;
  KVX_CONSTANT int kCountBits = 9;
  KVX_CONSTANT int kGreatestCount = (1 << kCountBits) - 1;
  KVX_CONSTANT int kNanExponent = 63;
  KVX_CONSTANT int kGreatestPlain = (kNanExponent << kCountBits) - 1;  // neither loose nor NaN
  KVX_CONSTANT int kExponentBias = 127 - 42;                           // The least unit is 2^-42.
  KVX_CONSTANT float kUnitsPerMultiple = 4.0f;

  // ---- Decoding. `Integer` is one number or a vector. ----

  // The bits of a stored scale's unit, as a float. The first is only for scales up to
  // kGreatestPlain.
  template <class Integer>
  KVX_INLINE static Integer plain_unit_bits(Integer stored) {
    return ((stored >> kCountBits) + kExponentBias) << 23;
  }
  template <class Integer>
  KVX_INLINE static Integer unit_bits(Integer stored) {
    const Integer unflagged = stored & (kLooseBit - 1);
    return unflagged > kGreatestPlain ? Integer() + 0x7fc00000 : plain_unit_bits(unflagged);
  }

  // The factor of a frame's balance. Between two powers of 2, it rises in equal steps.
  template <class Integer>
  KVX_INLINE static Integer balance_bits(Integer steps) {
    return (steps + 127 * kBalanceSteps) * ((1 << 23) / kBalanceSteps);
  }

  // Reads one head of one slot. Its values stay balanced and rotated.
  struct Row {
    KVX_INLINE float code(int i) const {
      return float(record[cohorts.code_at(member, i)] >> i / 16 % 2 * 4 & 15);
    }
    KVX_INLINE float value(int i) const {
      return (code(i) - kZeroCode) * scale + float(int8_t(centre[i])) * multiple;
    }

    Cohorts cohorts;
    KVX_GLOBAL const uint8_t* record;
    KVX_GLOBAL const uint8_t* centre;
    int member;
    float scale;
    float multiple;
    bool is_loose;
  };

  KVX_INLINE static Row row_in(KVX_GLOBAL const uint8_t* plane, Cohorts cohorts,
                               KVX_GLOBAL const uint8_t* frame, int64_t slot, int head) {
    KVX_GLOBAL const uint8_t* record = plane + cohorts.record_at(slot, head);
    const int member = cohorts.member_of(slot);
    const int stored = load_uint16(record + cohorts.scale_at(member));
    const float unit = as_float(uint32_t(unit_bits(stored)));
    const float multiple = float(int8_t(record[cohorts.multiple_at(member)]));
    const bool is_loose = stored >= kLooseBit;
    const Row row = {
        cohorts,
        record,
        is_loose ? frame + cohorts.frame_centre_at(head) : record + cohorts.centre_at(),
        member,
        float(stored & kGreatestCount) * unit,
        multiple * kUnitsPerMultiple * unit,
        is_loose};
    return row;
  }

  // ---- Encoding. Sums are of integers, so that no back end's order of adding changes a code. ----

  // Rounding to the exact copies' type makes a row the same, whether it comes from them or not.
  KVX_INLINE static Floats admit(Floats x) { return from_float16(to_float16(within_float16(x))); }
  // What an admitted value adds to its cohort's centre. A row that is not finite spoils no other.
  KVX_INLINE static Floats share_of_centre(Floats x) {
    return magnitude(x) <= FLT_MAX ? x : splat(0.0f);
  }
  // A centre's values, from the cohort's balanced and rotated sum and its greatest magnitude.
  KVX_INLINE static Floats centre_of(Floats sum, Floats greatest) {
    return to_floats(round_to_even(confine(sum / greatest * 127.0f, -127.0f, 127.0f)));
  }

  // Stores a whole row as a member of the record that `row` writes to. Of `centre`, which is a
  // group too, it reads only the values.
  template <class Group>
  KVX_INLINE static void encode(Group row, Group centre, Cohorts cohorts, int member,
                                bool is_loose) {
    const Floats greatest = row.greatest_magnitude();
    const Floats along = projection(row, centre, greatest);
    // The unit leaves room for the scale's count, and for the multiple.
    const Floats for_scale = greatest_rest(row, centre, along) / (kZeroCode * 400.0f);
    const Floats for_multiple = magnitude(along) / (kUnitsPerMultiple * 127.0f);
    const Floats exponent_above =
        to_floats((as_ints(greater_of(for_scale, for_multiple)) >> 23) + 1 - kExponentBias);
    const Ints exponent = truncate(confine(exponent_above, 0.0f, float(kNanExponent - 1)));
    const Floats unit = from_bits(unit_bits(exponent << kCountBits));
    const Ints multiple =
        round_to_even(confine(along / (kUnitsPerMultiple * unit), -127.0f, 127.0f));

    const Floats factor = to_floats(multiple) * kUnitsPerMultiple * unit;
    const Fit fit = best_fit(row, centre, factor);
    store_codes(row, centre, factor, fit.reciprocal, cohorts, member);
    const Ints count = round_to_even(confine(fit.scale / unit, 0.0f, float(kGreatestCount)));
    const Ints scale = exponent << kCountBits | count;
    const Ints or_nan = greatest <= FLT_MAX ? scale : Ints() + (kNanExponent << kCountBits);
    const Ints flagged = or_nan | (is_loose ? int(kLooseBit) : 0);
    row.store(cohorts.scale_at(member), to_halves(Bits(flagged)), 1);
    row.store(cohorts.multiple_at(member), to_bytes(multiple), 1);
  }

 private:
  // How many scales are tried, each smaller than the one before by this share of the first.
  KVX_CONSTANT int kScalesTried = 8;
  KVX_CONSTANT float kScaleStep = 0.04f;
  // Sums take the values as integers up to this. That many products of them fit in 32 bits.
  KVX_CONSTANT float kGrid = 1000.0f;

  struct Fit {
    Floats reciprocal;  // of the scale that makes the codes
    Floats scale;       // that is stored
  };

  KVX_INLINE static Ints on_grid(Floats x) { return round_to_even(confine(x, -kGrid, kGrid)); }
  KVX_INLINE static Ints code(Floats steps) {
    return round_to_even(confine(steps + kZeroCode, 0.0f, 15.0f));
  }

  // The multiple of the centre that is nearest to the row.
  template <class Group>
  KVX_INLINE static Floats projection(Group row, Group centre, Floats greatest) {
    const Floats to_grid = kGrid / greatest;
    Ints products = Ints();
    Ints squares = Ints();
    for (int i = 0; i < row.count; i += kLanes) {
      const Ints direction = truncate(centre.values(i));
      products += on_grid(row.values(i) * to_grid) * direction;
      squares += direction * direction;
    }
    const Floats ratio = to_floats(row.fold_sum(products)) / to_floats(row.fold_sum(squares));
    return confine(ratio / to_grid, -FLT_MAX, FLT_MAX);
  }

  template <class Group>
  KVX_INLINE static Floats rest(Group row, Group centre, Floats factor, int i) {
    return row.values(i) - factor * centre.values(i);
  }

  template <class Group>
  KVX_INLINE static Floats greatest_rest(Group row, Group centre, Floats factor) {
    Floats greatest = splat(0.0f);
    for (int i = 0; i < row.count; i += kLanes) {
      greatest = greater_of(magnitude(rest(row, centre, factor, i)), greatest);
    }
    return row.fold_max(greatest);
  }

  // Finds the codes that point most nearly along the rest of the row. Their scale then leaves no
  // error in that direction, which is where the queries that attend to a key point. That takes a
  // quarter off the divergence that the least squared error gives.
  template <class Group>
  KVX_INLINE static Fit best_fit(Group row, Group centre, Floats factor) {
    const Floats greatest = greatest_rest(row, centre, factor);
    const Floats to_grid = kGrid / greatest;
    Ints squares = Ints();
    Ints products[kScalesTried] = {};
    Ints code_squares[kScalesTried] = {};
    for (int i = 0; i < row.count; i += kLanes) {
      const Ints value = on_grid(rest(row, centre, factor, i) * to_grid);
      const Floats size = magnitude(to_floats(value));
      const Ints whole_size = truncate(size);
      const Ints in_row = row.lane_numbers() < float(row.count - i) ? Ints() + 15 : Ints();
      squares += value * value;
      for (int tried = 0; tried < kScalesTried; ++tried) {
        // Twice the magnitude of a code's value is an odd number up to 15.
        const Ints odd = truncate(size * (steps_at_greatest(tried) / kGrid)) * 2 + 1;
        const Ints level = odd < in_row ? odd : in_row;
        products[tried] += level * whole_size;
        code_squares[tried] += level * level;
      }
    }
    Floats best = splat(-1.0f);
    Fit fit = {splat(0.0f), splat(0.0f)};
    const Floats twice_squares = to_floats(row.fold_sum(squares)) * 2.0f;
    for (int tried = 0; tried < kScalesTried; ++tried) {
      const Floats product = to_floats(row.fold_sum(products[tried]));
      const Floats alignment = product * product / to_floats(row.fold_sum(code_squares[tried]));
      fit.reciprocal = alignment > best ? steps_at_greatest(tried) / greatest : fit.reciprocal;
      fit.scale = alignment > best ? twice_squares / product / to_grid : fit.scale;
      best = greater_of(alignment, best);
    }
    return fit;
  }

  static KVX_CONSTEXPR float steps_at_greatest(int tried) {
    return kZeroCode / (1.0f - kScaleStep * float(tried));
  }

  // The codes from `first` on. Those past the row's end are 0.
  template <class Group>
  KVX_INLINE static Ints codes(Group row, Group centre, Floats factor, Floats reciprocal,
                               int first) {
    const Ints result = code(rest(row, centre, factor, first) * reciprocal);
    return row.lane_numbers() < float(row.count - first) ? result : Ints();
  }

  template <class Group>
  KVX_INLINE static void store_codes(Group row, Group centre, Floats factor, Floats reciprocal,
                                     Cohorts cohorts, int member) {
    for (int slab = 0; slab < row.count; slab += kGroupValues) {
      for (int i = slab; i < slab + 16; i += kLanes) {
        const Ints low = codes(row, centre, factor, reciprocal, i);
        const Ints high = codes(row, centre, factor, reciprocal, i + 16);
        row.scatter(cohorts, member, i, to_bytes(low | high << 4));
      }
    }
  }
};

}  // namespace KVX_CODEC_NAMESPACE
