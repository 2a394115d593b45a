// The arithmetic that codecs are written in. This header declares it, and each back end defines it.
//
// An encoder works on kLanes values at once. On the CPU they are the lanes of a vector, and the
// codecs are compiled once for each instruction set: its file sets KVX_ISA and KVX_LANES. On a GPU
// they are the threads of a warp, so each type below is a single number. The operators of C++ work
// on both kinds, `?:` included. A comparison's result is only for `?:`, `|` and `any`.
#pragma once

#include "base/portable.h"

#ifdef KVX_ISA
#define KVX_CODEC_NAMESPACE kvx::KVX_ISA
#define KVX_EACH_LANE(Number) Number __attribute__((vector_size(sizeof(Number) * KVX_LANES)))
#else
#define KVX_CODEC_NAMESPACE kvx
#define KVX_EACH_LANE(Number) Number
#define KVX_LANES 32
#endif

#ifdef __CUDACC__
#define KVX_PRIMITIVE __device__
#else
#define KVX_PRIMITIVE
#endif

namespace KVX_CODEC_NAMESPACE {

KVX_CONSTANT int kLanes = KVX_LANES;

using Floats = KVX_EACH_LANE(float);
using Ints = KVX_EACH_LANE(int32_t);
using Bits = KVX_EACH_LANE(uint32_t);
using Halves = KVX_EACH_LANE(uint16_t);
using Bytes = KVX_EACH_LANE(uint8_t);

// The same value in every lane.
KVX_PRIMITIVE Floats splat(float x);

// The same bits as another type.
KVX_PRIMITIVE Bits as_bits(Floats x);
KVX_PRIMITIVE Ints as_ints(Floats x);
KVX_PRIMITIVE Floats from_bits(Ints x);

KVX_PRIMITIVE Floats to_floats(Ints x);
// These two keep the low bits.
KVX_PRIMITIVE Halves to_halves(Bits x);
KVX_PRIMITIVE Bytes to_bytes(Ints x);
// These two need a magnitude below 2^22.
KVX_PRIMITIVE Ints truncate(Floats x);
KVX_PRIMITIVE Ints round_to_even(Floats x);

// Ties go to even. A finite value must be within the range of float16.
KVX_PRIMITIVE Halves to_float16(Floats x);
KVX_PRIMITIVE Floats from_float16(Halves bits);

KVX_PRIMITIVE Floats magnitude(Floats x);
// Gives `b` where `a` is NaN.
KVX_PRIMITIVE Floats greater_of(Floats a, Floats b);
// Brings finite values within [-limit, limit], and leaves infinities and NaN.
KVX_PRIMITIVE Floats saturate(Floats x, float limit);
// Brings all values within [low, high]. NaN becomes 0.
KVX_PRIMITIVE Floats confine(Floats x, float low, float high);

// Decoders work on single numbers on every back end. An address is a multiple of what it loads.
KVX_PRIMITIVE uint16_t load_uint16(KVX_GLOBAL const uint8_t* at);
KVX_PRIMITIVE uint32_t load_uint32(KVX_GLOBAL const uint8_t* at);
KVX_PRIMITIVE float as_float(uint32_t bits);
KVX_PRIMITIVE float half_as_float(uint16_t bits);

}  // namespace KVX_CODEC_NAMESPACE
