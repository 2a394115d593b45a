// A library takes the default for a field that a caller's struct lacks, and else the caller's
// value. This is compiled with the header that CMakeLists.txt gives an `added` field in every
// struct.
#include <cstdio>
#include <cstdlib>

#include "capi/call.h"

namespace {

using kvx::capi::Call;

constexpr int64_t kDefaultOfAdded = 7;

void check(bool holds, const char* name, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "%s: %s\nThe last error: %s\n", name, fault, kvx_last_error());
  std::exit(1);
}

template <class Options>
void check_reading(const char* name, const Options& defaults) {
  const auto added_at_size = [&](size_t size) {
    Options given = defaults;
    given.size = size;
    given.added = 99;
    int64_t added = -1;
    Call::run("test",
              [&](const Call& call) { added = call.options(name, &given, defaults).added; });
    return added;
  };
  check(added_at_size(offsetof(Options, added)) == kDefaultOfAdded, name, "the default was lost");
  check(added_at_size(sizeof(Options)) == 99, name, "the caller's value was lost");
  check(added_at_size(sizeof(Options) - 4) == -1, name, "half of a field was read");
}

}  // namespace

int main() {
  const kvx_layer_options layer = kvx_layer_defaults(1, 8);
  const kvx_cache_options options = kvx_cache_defaults(1, &layer);
  check_reading("layer", layer);
  check_reading("cache", options);
  check_reading("sparse", kvx_sparse_defaults());
  check_reading("attend", kvx_attend_defaults());
  check_reading("plan", kvx_plan_defaults(1, 1));
  check_reading("draft", kvx_draft_defaults());
  check_reading("pool", kvx_pool_defaults());

  // Today's library would refuse `added`, so this shows that the tests link the later one.
  kvx_cache* cache = nullptr;
  check(kvx_cache_create(&options, &cache) == KVX_OK, "cache", "the library lacks the field");
  kvx_cache_free(cache);
  std::puts("ok");
}
