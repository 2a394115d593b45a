// Everything shared that the kernels use. Each instruction set's file includes this before it
// turns its instructions on, so that no shared inline function is compiled with them: the linker
// could pick that copy for a CPU that lacks them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>

#include "backend/jobs.h"
#include "backend/limits.h"
#include "base/numbers.h"
#include "base/portable.h"
#include "cpu/kernels.h"
#include "cpu/tile_visibility.h"
#include "cpu/workspace.h"
#include "formats/table.h"

#define KVX_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define KVX_BEGIN_TARGET(features) \
  KVX_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KVX_END_TARGET KVX_PRAGMA(clang attribute pop)
#define KVX_UNROLL KVX_PRAGMA(unroll)
#else
#define KVX_BEGIN_TARGET(features) KVX_PRAGMA(GCC push_options) KVX_PRAGMA(GCC target(features))
#define KVX_END_TARGET KVX_PRAGMA(GCC pop_options)
#define KVX_UNROLL KVX_PRAGMA(GCC unroll 32)
#endif
