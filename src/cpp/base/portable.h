// Macros for headers that are compiled three ways: as C++ for the host, by nvcc, and as Metal.
//
// Such a header keeps to what Metal has of C++14: no lambdas, no `if constexpr`, no inheritance, no
// `double` and no standard library. Each of its pointers and references names an address space. It
// is ASCII, and with quotes it includes only headers of its kind, since cmake/metal.cmake pastes
// those into the shaders, ahead of the file that includes them.
//
//   KVX_INLINE      a function that kernels call, which is always inlined
//   KVX_CONSTEXPR   a constexpr function that both kernels and the host call
//   KVX_CONSTANT    a compile-time constant, in a struct or in a namespace
//   KVX_GLOBAL      the address space of buffers
//   KVX_ARGUMENT    the address space of a kernel's arguments, which are read-only
//   KVX_THREAD      the address space of local variables
#pragma once

#ifdef __METAL_VERSION__

#define KVX_INLINE inline __attribute__((always_inline))
#define KVX_CONSTEXPR constexpr
#define KVX_CONSTANT static constant constexpr
#define KVX_GLOBAL device
#define KVX_ARGUMENT constant
#define KVX_THREAD thread

#else

#include <cfloat>
#include <cmath>
#include <cstdint>

// Apple's math.h includes a part of float.h, after which some libc++ versions skip the rest.
#ifndef FLT_MAX
#define FLT_MAX __FLT_MAX__
#endif
#ifndef INFINITY
#define INFINITY __builtin_inff()
#endif
#ifndef NAN
#define NAN __builtin_nanf("")
#endif

#ifdef __CUDACC__
#define KVX_INLINE __device__ __forceinline__
#define KVX_CONSTEXPR __host__ __device__ constexpr
#else
#define KVX_INLINE [[gnu::always_inline]] inline
#define KVX_CONSTEXPR constexpr
#endif
#define KVX_CONSTANT static constexpr
#define KVX_GLOBAL
#define KVX_ARGUMENT const
#define KVX_THREAD

#endif
