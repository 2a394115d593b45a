// How values become codes. The CPU compiles this over vectors and Metal over single numbers, so it
// keeps to what C++14 and both have in common, and the two store the same bytes.
#pragma once

KVX_INLINE Floats float16_value(Floats x) { return saturate(x, 65504.0f); }

KVX_INLINE Bits bfloat16_code(Floats value) {
  const Floats x = saturate(value, 3.38953139e38f);
  const Bits bits = as_bits(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// e4m3fn has no infinities, so those saturate too.
KVX_INLINE Ints fp8_code(Floats x) {
  const Floats size = confine(magnitude(x), 0.0f, 448.0f);
  const Ints bits = as_ints(size);
  const Ints normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Ints code = size < 0.015625f ? round_to_even(size * 512.0f) : normal;
  return (x == x ? code : code | 0x7f) | (as_ints(x) >> 24 & 0x80);
}

KVX_INLINE Ints int8_code(Floats x) { return round_to_even(confine(x, -127.0f, 127.0f)); }

// Without the cap, the greatest code times the rounded scale could overflow.
KVX_INLINE Floats token_scale(Floats greatest, float greatest_code) {
  return saturate(greatest, FLT_MAX * 0.999f) / greatest_code;
}

// What ggml multiplies a block by. As in its reference, that comes from the factor before it is
// rounded to float16, and one that overflows gives the code 0.
KVX_INLINE Floats ggml_reciprocal(Floats factor) {
  const Floats reciprocal = 1.0f / (magnitude(factor) < 65520.0f ? factor : float16_value(factor));
  return factor == 0.0f ? splat(0.0f) : magnitude(reciprocal) > FLT_MAX ? splat(NAN) : reciprocal;
}

// Ties round away from 0.
KVX_INLINE Ints q8_0_code(Floats scaled) {
  const Floats x = confine(scaled, -127.0f, 127.0f);
  const Ints whole = truncate(x);
  return whole + truncate((x - to_floats(whole)) * 2.0f);
}

KVX_INLINE Ints q4_0_code(Floats scaled) { return truncate(confine(scaled + 8.5f, 0.0f, 15.0f)); }

// int4 takes the range of float16. Its step and its offset are rounded before the codes are made.
KVX_INLINE Floats int4_step(Floats least, Floats greatest) {
  return (float16_value(greatest) - float16_value(least)) / 15.0f;
}

KVX_INLINE Ints int4_code(Floats x, Floats step, Floats offset) {
  return round_to_even(confine((float16_value(x) - offset) / step, 0.0f, 15.0f));
}
