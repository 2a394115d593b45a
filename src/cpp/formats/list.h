// The list of formats. The host's table and each back end's dispatch are made from it.
#pragma once

#include "formats/floats.h"
#include "formats/ggml.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/kv4.h"

// Calls X with each format's struct, in the order of kvx::Format. The struct Name is Format::kName.
#define KVX_FORMATS(X) \
  X(Float32)           \
  X(Float16)           \
  X(BFloat16)          \
  X(Int8)              \
  X(Fp8)               \
  X(Q8_0)              \
  X(Q4_0)              \
  X(Int4)              \
  X(Kv4)
