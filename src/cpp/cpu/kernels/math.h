// Vector arithmetic that is the same for every instruction set. It builds on the types and
// functions of the instruction set's file, and defines the rest of what formats/lanes.h declares.
#pragma once

namespace kvx::KVX_ISA {

// Lane i of the result is lane Source::of(i) of `a` followed by `b`.
template <class Source, int... Lane>
KVX_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source::of(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source::of(Lane)...});
#endif
}

template <class Source>
KVX_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Lanes whose index has the bit `Bit` come from `b`; `Flip` is xor-ed into the index.
template <int Bit, int Flip>
struct Blend {
  static constexpr int of(int lane) { return (lane & Bit ? kLanes : 0) + (lane ^ Flip); }
};

// In each four lanes: the even (or odd) lanes of `a`, then those of `b`.
template <int Odd>
struct Unzip {
  static constexpr int of(int lane) {
    return (lane & 2 ? kLanes : 0) + (lane & ~3) + (lane & 1) * 2 + Odd;
  }
};

// The even (or odd) lanes of `a`, then those of `b`.
template <int Odd>
struct EverySecond {
  static constexpr int of(int lane) { return 2 * lane + Odd; }
};

// The first (or second) halves of `a` and `b`, lane by lane in turns.
template <int Half>
struct Zip {
  static constexpr int of(int lane) { return lane % 2 * kLanes + Half * kLanes / 2 + lane / 2; }
};

// Lane i of the result is the sum of all lanes of vectors[i].
template <int Count = kLanes>
KVX_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = Count / 2;
    const Floats a = sum_each<kHalf>(vectors);
    const Floats b = sum_each<kHalf>(vectors + kHalf);
    if constexpr (Count <= 4) {
      return shuffle<Unzip<0>>(a, b) + shuffle<Unzip<1>>(a, b);
    } else {
      return shuffle<Blend<kHalf, 0>>(a, b) + shuffle<Blend<kHalf, kHalf>>(a, b);
    }
  }
}

// Exchanges the off-diagonal blocks of each square of 2 * Size lanes and vectors.
template <int Size, int Upper>
struct Exchange {
  static constexpr int of(int lane) {
    return (lane & Size ? kLanes : 0) + (lane & ~Size) + Upper * Size;
  }
};

template <int Size = 1>
KVX_INLINE void transpose(Floats (&square)[kLanes]) {
  if constexpr (Size < kLanes) {
    KVX_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Size) continue;
      const Floats a = square[i];
      const Floats b = square[i | Size];
      square[i] = shuffle<Exchange<Size, 0>>(a, b);
      square[i | Size] = shuffle<Exchange<Size, 1>>(a, b);
    }
    transpose<2 * Size>(square);
  }
}

// Lane i of the result is the sum, or the greatest, of the lanes that equal i modulo `Period`.
template <int Period = 1>
KVX_INLINE Floats fold_sum(Floats x) {
  if constexpr (Period >= kLanes) {
    return x;
  } else {
    return fold_sum<2 * Period>(x + shuffle<Blend<0, Period>>(x, x));
  }
}

template <int Period = 1>
KVX_INLINE Floats fold_max(Floats x) {
  if constexpr (Period >= kLanes) {
    return x;
  } else {
    return fold_max<2 * Period>(max(x, shuffle<Blend<0, Period>>(x, x)));
  }
}

template <int Period = 1>
KVX_INLINE Ints fold_sum(Ints x) {
  if constexpr (Period >= kLanes) {
    return x;
  } else {
    return fold_sum<2 * Period>(x + (Ints)shuffle<Blend<0, Period>>((Floats)x, (Floats)x));
  }
}

// Lane i of the result is the sum, or the greatest, of all lanes of vectors[i % 4].
KVX_INLINE Floats sum_of_four(const Floats (&vectors)[4]) {
  return fold_sum<4>(sum_each<4>(vectors));
}

KVX_INLINE Floats max_of_pairs(Floats a, Floats b) {
  return max(shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b));
}
KVX_INLINE Floats max_of_four(const Floats (&vectors)[4]) {
  return fold_max<4>(
      max_of_pairs(max_of_pairs(vectors[0], vectors[1]), max_of_pairs(vectors[2], vectors[3])));
}

KVX_INLINE Floats greater_of(Floats a, Floats b) { return max(a, b); }
KVX_INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
KVX_INLINE Floats with_sign_of(Floats sign, Floats positive) {
  return (Floats)((Bits)positive | ((Bits)sign & 0x80000000));
}

// The compiler makes one instruction of this loop.
KVX_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

KVX_INLINE Floats saturate(Floats x, float limit) {
  const Floats size = magnitude(x);
  return ((size > limit) & (size < INFINITY)) ? with_sign_of(x, splat(limit)) : x;
}

KVX_INLINE Floats confine(Floats x, float low, float high) {
  return x == x ? -max(-max(x, splat(low)), splat(-high)) : Floats{};
}

// Adding this to a small number rounds it, ties to even, into the low bits of the sum.
inline constexpr float kRounder = 0x1.8p23f;

KVX_INLINE Ints round_to_even(Floats x) { return (Ints)(x + kRounder) - (Ints)splat(kRounder); }
KVX_INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }

KVX_INLINE uint16_t load_uint16(const uint8_t* at) { return load<uint16_t>(at); }
KVX_INLINE uint32_t load_uint32(const uint8_t* at) { return load<uint32_t>(at); }
KVX_INLINE float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
KVX_INLINE float half_as_float(uint16_t bits) { return from_float16(bits - Halves{})[0]; }

// The greatest magnitude among `count` values, a multiple of kLanes; NaN if one is NaN.
KVX_INLINE float greatest_magnitude(const float* values, int count) {
  Floats greatest{};
  Ints any_nan{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i);
    greatest = max(magnitude(x), greatest);
    any_nan |= x != x;
  }
  return any(any_nan) ? NAN : fold_max(greatest)[0];
}

// e^x to about 2e-7, for x up to 80. Results under 1e-30 become 0: they count for nothing in a
// softmax, and their subnormal products would be slow.
KVX_INLINE Floats exp(Floats x) {
  const Floats rounded = mul_add(x, splat(1.44269504f), splat(kRounder + 127));
  const Floats r = mul_add(rounded - (kRounder + 127), splat(-0.693147181f), x);
  Floats series = mul_add(r, splat(0.00829031866f), splat(0.0418979517f));
  series = mul_add(r, series, splat(0.166676363f));
  series = mul_add(r, series, splat(0.499991494f));
  series = mul_add(r, series, splat(0.999999707f));
  series = mul_add(r, series, splat(1));
  return x < -69.0f ? Floats{} : series * (Floats)((Bits)rounded << 23);
}

// The same to 3e-6, for several vectors. It takes each step for all of
// them in turn, as a CPU does not look far enough ahead to overlap whole chains.
template <int kCount>
KVX_INLINE void exp_each(Floats (&x)[kCount]) {
  // The minimax polynomial for 2^r, with r within 1/2 of 0. The highest power comes first.
  constexpr float kTerms[] = {0.00957010191f, 0.0559178603f, 0.240247448f, 0.693121815f,
                              0.999999261f};
  Floats rounded[kCount];
  Floats series[kCount];
  KVX_UNROLL
  for (int i = 0; i < kCount; ++i) {
    // The power of 2 for -88 has an exponent of 0, and so is 0.
    x[i] = x[i] < -69.0f ? splat(-88.0f) : x[i];
    rounded[i] = in_register(mul_add(x[i], splat(1.44269504f), splat(kRounder + 127)));
  }
  KVX_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Floats whole = (kRounder + 127) - rounded[i];
    rounded[i] = (Floats)((Bits)rounded[i] << 23);
    x[i] = in_register(mul_add(x[i], splat(1.44269504f), whole));
  }
  KVX_UNROLL
  for (int term = 1; term < 5; ++term) {
    KVX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      series[i] =
          in_register(mul_add(term == 1 ? splat(kTerms[0]) : series[i], x[i], splat(kTerms[term])));
    }
  }
  KVX_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = series[i] * rounded[i];
}

KVX_INLINE Floats tanh(Floats x) {
  const Floats size = magnitude(x);
  const Floats square = x * x;
  // Near 0 the quotient cancels, so Taylor's series takes over.
  Floats series = mul_add(square, splat(62.0f / 2835), splat(-17.0f / 315));
  series = mul_add(square, series, splat(2.0f / 15));
  series = mul_add(square, series, splat(-1.0f / 3));
  series = mul_add(square * x, series, x);
  const Floats decay = exp(size * -2.0f);
  return size < 0.25f ? series : with_sign_of(x, (1.0f - decay) / (1.0f + decay));
}

}  // namespace kvx::KVX_ISA
