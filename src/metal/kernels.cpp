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

static_assert(sizeof(MoveArguments) < 4096 && sizeof(AttendArguments) < 4096);

using Settings = std::array<int, 5>;

// Compiles `source` once for each `settings`, and returns one of its kernels. `prefix()` gives the
// lines that put the settings into the source.
template <class Prefix>
void* pipeline(const char* source, Settings settings, const char* kernel, int threads,
               const Prefix& prefix) {
  struct Library {
    Object compiled;
    std::map<std::string_view, Object> pipelines;
  };
  static std::mutex mutex;
  static auto& libraries = *new std::map<std::pair<const char*, Settings>, Library>;
  const std::lock_guard lock(mutex);
  Library& library = libraries[{source, settings}];
  if (!library.compiled) {
    library.compiled = compile_library(
        text("#include <metal_stdlib>\nusing namespace metal;\n", prefix(), source));
  }
  Object& found = library.pipelines[kernel];
  if (!found) found = make_pipeline(library.compiled, kernel, threads);
  return found.get();
}

// The macros that tell a shader the codec and the size of some rows.
std::string define_rows(const char* name, const StoredRows& stored) {
  return text("#define ", name, "_FORMAT kvx::", info(stored.format).codec, "\n#define ", name,
              "_DIM ", stored.dim, "\n");
}

}  // namespace

void* move_kernel() {
  return pipeline(kMoveSource, {}, "move_slots", kSimdWidth, [] { return ""; });
}

void* transfer_kernel(const StoredRows& stored, bool stores, bool raw) {
  const char* const names[2][2] = {{"gather_rows", "gather_codes"}, {"store_rows", "store_codes"}};
  // The codes depend on where a multiply and an add are fused.
  return pipeline(kTransferSource, {static_cast<int>(stored.format), stored.dim},
                  names[stores][raw], kSimdWidth,
                  [&] { return "#pragma METAL fp contract(off)\n" + define_rows("KVX", stored); });
}

AttentionKernels attention_kernels(const StoredRows& keys, const StoredRows& values, int rows) {
  const bool prefill = rows == kPrefillRows;
  const Settings settings{static_cast<int>(keys.format), keys.dim, static_cast<int>(values.format),
                          values.dim, rows};
  const auto find = [&](const char* kernel, int threads) {
    return pipeline(prefill ? kPrefillSource : kDecodeSource, settings, kernel, threads, [&] {
      return text(define_rows("KVX_KEY", keys), define_rows("KVX_VALUE", values),
                  "#define KVX_ROWS ", rows, "\n");
    });
  };
  return {find("load_queries", kSimdWidth),
          find(prefill ? "prefill" : "decode", kSimdGroups * kSimdWidth),
          find("finish", kSimdWidth)};
}

}  // namespace kvx::metal
