#include "metal/kernels.h"

#include <array>
#include <map>
#include <mutex>
#include <string_view>

#include "base/message.h"
#include "formats/table.h"
#include "metal/gpu.h"
#include "metal_sources.h"  // made by CMake: the source of each library

namespace kvx::metal {
namespace {

// What a library's macros say, and the values of a pipeline's function constants.
using Settings = std::array<int, 7>;
using Options = std::array<bool, kOptionCount>;

// The codes depend on where a multiply and an add are fused.
constexpr char kPreamble[] =
    "#include <metal_stdlib>\nusing namespace metal;\n#pragma METAL fp contract(off)\n";

struct Kernel {
  const char* name;
  int threads = kSimdWidth;
  Options options = {};
};

// Compiles `source` once for each `settings`, and returns one of its kernels. `macros()` gives the
// lines that put the settings into the source.
template <class Macros>
void* pipeline(const char* source, Settings settings, Kernel kernel, const Macros& macros) {
  struct Library {
    Object compiled;
    std::map<std::pair<std::string_view, Options>, Object> pipelines;
  };
  static std::mutex mutex;
  static auto& libraries = *new std::map<std::pair<const char*, Settings>, Library>;
  const std::lock_guard lock(mutex);
  Library& library = libraries[{source, settings}];
  if (!library.compiled) library.compiled = compile_library(text(kPreamble, macros(), source));
  Object& found = library.pipelines[{kernel.name, kernel.options}];
  if (!found) found = make_pipeline(library.compiled, kernel.name, kernel.options, kernel.threads);
  return found.get();
}

void* pipeline(const char* source, Kernel kernel) {
  return pipeline(source, {}, kernel, [] { return ""; });
}

template <class Value>
std::string define(const char* name, const Value& value) {
  return text("#define KVX_", name, " ", value, "\n");
}

std::string define(const char* name, Format format) {
  return define(name, text("kvx::", info(format).codec));
}

// For the kernels that see one plane of codes.
void* row_pipeline(const char* source, const StoredRows& stored, const char* kernel) {
  return pipeline(source, {static_cast<int>(stored.format), stored.dim}, {kernel},
                  [&] { return define("FORMAT", stored.format) + define("DIM", stored.dim); });
}

// The other two formats have numbers that are too great or too small for 16 bits.
bool fits_halves(const StoredRows& stored) {
  return stored.format != Format::kFloat32 && stored.format != Format::kBFloat16;
}

bool has_block_gaps(const StoredRows& stored) {
  return stored.block_stride != stored.block_size * stored.slot_stride ||
         stored.scale_block_stride != stored.block_size * stored.scale_slot_stride;
}

}  // namespace

void* move_kernel() { return pipeline(kMoveSource, {"move_slots"}); }

void* copy_planes_kernel() { return pipeline(kMoveSource, {"copy_planes", kCopyThreads}); }

void* centred_move_kernel(const StoredRows& stored) {
  return row_pipeline(kCentredSource, stored, "move_centred");
}

void* transfer_kernel(const StoredRows& stored, Direction direction, bool raw) {
  const char* const names[2][2] = {{"gather_rows", "gather_codes"}, {"store_rows", "store_codes"}};
  return row_pipeline(kTransferSource, stored, names[direction == Direction::kStore][raw]);
}

void* copy_rows_kernel() { return pipeline(kOpsSource, {"copy_rows"}); }

void* merge_kernel() { return pipeline(kOpsSource, {"merge_part"}); }

void* turn_kernel() { return pipeline(kOpsSource, {"turn_queries"}); }

AttentionKernels attention_kernels(const AttendJob& job, const AttendJob* over_copies, int rows) {
  const StoredRows& keys = job.keys;
  const StoredRows& values = job.values;
  const bool is_prefill = rows == kPrefillRows;
  const int has_copies = over_copies != nullptr;
  const int halves =
      is_prefill && job.precision == Precision::kFast && fits_halves(keys) && fits_halves(values);
  // The formats of the copies follow from the others.
  const Settings settings{static_cast<int>(keys.format),
                          keys.dim,
                          static_cast<int>(values.format),
                          values.dim,
                          rows,
                          has_copies,
                          halves};
  const auto macros = [&] {
    const int completes = has_copies && !is_prefill && (keys.is_centred() || values.is_centred());
    std::string lines = define("KEY_FORMAT", keys.format) + define("KEY_DIM", keys.dim) +
                        define("VALUE_FORMAT", values.format) + define("VALUE_DIM", values.dim) +
                        define("ROWS", rows) + define("HALVES", halves) +
                        define("HAS_COPIES", has_copies) + define("COMPLETES_COHORTS", completes);
    if (!over_copies) return lines;
    return lines + define("KEY_COPY_FORMAT", over_copies->keys.format) +
           define("VALUE_COPY_FORMAT", over_copies->values.format);
  };
  Options options;
  options[kMaskOption] = job.rule.mask_tokens > 0;
  options[kSoftcapOption] = job.rule.softcap > 0;
  options[kAlibiOption] = job.rule.alibi_heads > 0;
  options[kBlockGapOption] = has_block_gaps(keys) || has_block_gaps(values);
  const auto find = [&](const char* name, int simd_groups) {
    return pipeline(is_prefill ? kPrefillSource : kDecodeSource, settings,
                    {name, simd_groups * kSimdWidth, options}, macros);
  };
  return {is_prefill ? find("prefill", kPrefillSimdGroups) : find("decode", kDecodeSimdGroups),
          find("finish", 1)};
}

}  // namespace kvx::metal
