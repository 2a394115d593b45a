// Makes the Nth allocation of each call fail, for every N, and checks that nothing changed.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "check.h"
#include "files.h"
#include "kvx/kvx.h"
#include "kvx/ops.h"
#include "kvx/queue.h"
#include "kvx/threads.h"
#include "model.h"

namespace {

std::atomic<int64_t> allowed = -1;  // allocations until one fails, or negative for never
std::atomic<int64_t> allocations = 0;

bool next_fails() {
  ++allocations;
  return allowed >= 0 && allowed-- == 0;
}

void* allocate(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  if (next_fails() || posix_memalign(&memory, alignment, bytes ? bytes : 1) != 0)
    throw std::bad_alloc();
  return memory;
}

}  // namespace

// Not inlined, or the compiler takes free() for a mismatch.
[[gnu::noinline]] void* operator new(size_t bytes) { return allocate(bytes, 16); }
[[gnu::noinline]] void* operator new[](size_t bytes) { return allocate(bytes, 16); }
[[gnu::noinline]] void* operator new[](size_t bytes, std::align_val_t at) {
  return allocate(bytes, size_t(at));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete[](void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete[](void* memory, size_t) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete[](void* memory, std::align_val_t) noexcept {
  std::free(memory);
}

#ifdef __linux__
// The linker sends the planes' system calls here. Once one fails, so do the retries with less.
extern "C" {
static bool system_is_full = false;
void* __real_mmap(void*, size_t, int, int, int, off_t);
void* __real_mremap(void*, size_t, size_t, int, ...);
void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  system_is_full = system_is_full || next_fails();
  return system_is_full ? MAP_FAILED : __real_mmap(at, bytes, access, flags, file, offset);
}
void* __wrap_mremap(void* at, size_t old_bytes, size_t bytes, int flags, ...) {
  system_is_full = system_is_full || next_fails();
  return system_is_full ? MAP_FAILED : __real_mremap(at, old_bytes, bytes, flags);
}
}
#else
static bool system_is_full = false;
#endif

namespace {

using test::Floats;

// Three sequences that share blocks, on layers with and without a window.
struct World {
  // With `compact`, it has exact copies and sparse attention instead of the window.
  explicit World(bool compact = false) : cache(options(compact)) {
    step(sequences[0], 40);
    step(sequences[0], 2);
    sequences.push_back(sequences[0].fork());
    sequences.push_back(sequences[0].fork());
    sequences[0].publish(std::span(ids).first(5));
    matched = cache.match(ids);
    sequences[2].truncate(41);
    batch = cache.batch(sequences);
  }

  static kvx::CacheOptions options(bool compact) {
    kvx::CacheOptions options{
        .layers = {{2, {32, kvx::Format::kInt8}, {32, kvx::Format::kQ4_0}}, {2, {32}, {32}}},
        .block_size = 4};
    if (compact) {
      options.layers[0].values.format = kvx::Format::kInt4;
      options.exact_tokens = {2, 5};
      options.sparse = {kvx::Anchor::kDynamic, 2, {kvx::Retrieval::kKvHead, 8, 4, 8}};
    } else {
      options.layers[0].window = 6;
      options.sink_tokens = 2;
      options.max_rollback = 8;
    }
    return options;
  }

  void step(kvx::Sequence& sequence, int tokens) {
    for (int layer = 0; layer < 2; ++layer) sequence.append(layer, rows(tokens), rows(tokens));
  }
  kvx::Tensor rows(int tokens) { return {x.values.data(), kvx::kFloat32, {tokens, 2, 32}}; }

  // All that can be seen of the sequences, and of the caller's pool.
  std::string state() {
    std::string seen = kvx::text(cache.stats().used_blocks, " ", cache.stats().prefix_blocks, " ",
                                 cache.stats().sequences);
    for (kvx::Sequence& sequence : sequences) {
      for (int layer = 0; layer < 2; ++layer) {
        const kvx::Tensor table = sequence.block_table(layer);
        int64_t first = table.size();
        while (first > 0 && reinterpret_cast<int32_t*>(table.bytes())[first - 1] >= 0) --first;
        seen += kvx::text(" ", sequence.length(layer), " ", sequence.position(), " ", first);
        const auto [keys, values] =
            sequence.read(layer, std::min(4 * first, sequence.length(layer)));
        seen.append(reinterpret_cast<char*>(keys.bytes()), 4 * keys.size());
        seen.append(reinterpret_cast<char*>(values.bytes()), 4 * values.size());
      }
    }
    return seen.append(reinterpret_cast<char*>(pool.values.data()), 4 * pool.values.size());
  }

  const std::vector<int64_t> ids = std::vector<int64_t>(42, 7);
  Floats x{300, 2, 32, 1}, pool{20, 2, 32, 2};
  kvx::Cache cache;
  std::vector<kvx::Sequence> sequences{cache.sequence()};
  std::optional<kvx::Batch> batch;
  std::optional<kvx::Sequence> matched;  // an unused prefix would be evicted to make room
};

void fail_each_allocation(const char* name, bool compact, const std::function<void(World&)>& call) {
  World clean(compact);
  const std::string before = clean.state();
  call(clean);
  const std::string after = clean.state();
  for (int64_t n = 0;; ++n) {
    World world(compact);
    bool threw = false;
    allowed = n;
    try {
      call(world);
    } catch (const std::bad_alloc&) {
      threw = true;
    } catch (const kvx::CacheFullError&) {
      threw = true;
    }
    const bool reached = allowed.exchange(-1) < 0;
    system_is_full = false;
    // Sparse and exact steps plan after they store, so one that fails may have copied a shared
    // block.
    const auto seen = [&](const std::string& state) {
      return state.substr(compact ? state.find(' ') : 0);
    };
    CHECK(seen(world.state()) == seen(threw ? before : after), name, " with allocation ", n,
          " failing");
    if (threw) call(world);
    CHECK(world.state() == after, name, " again after allocation ", n, " failed");
    CHECK(reached || n > 0, name, " allocates nothing, so it needs no place here");
    if (!reached) return;
  }
}

}  // namespace

TEST(a_failed_allocation_changes_nothing) {
  kvx::set_num_threads(2);
  static const std::vector<int64_t> counts{100, 1, 3}, order{2, 2, 0}, drafted{6, 6, 5};
  static const std::vector<std::vector<int64_t>> paths{{1, 4}, {0, 5}, {2}},
      kept{{0, 39}, {38, 41}, {1}};
  static const test::Folder folder;
  static const std::string snapshot = folder / "a";
  static int64_t to[] = {0, 1, 2}, from[] = {1, 2, 0};
  const std::pair<const char*, std::function<void(World&)>> calls[] = {
      {"sequence", [](World& w) { w.cache.sequence(); }},
      {"batch", [](World& w) { w.cache.batch(w.sequences); }},
      {"reserve", [](World& w) { w.cache.reserve(1000); }},
      {"fork", [](World& w) { w.sequences[0].fork(); }},
      {"view", [](World& w) { w.sequences[0].view(1); }},
      {"read", [](World& w) { w.sequences[0].read_codes(0, 38); }},
      {"append", [](World& w) { w.sequences[2].append(0, w.rows(300), w.rows(300)); }},
      {"decode",
       [](World& w) {
         const kvx::Tensor row = w.rows(1);
         w.sequences[2].attend(1, row, {.k = &row, .v = &row});
       }},
      {"append to exported planes",
       [](World& w) {
         const kvx::Buffers exported = w.cache.buffers(1);
         w.sequences[1].append(1, w.rows(300), w.rows(300));
       }},
      {"attend",
       [](World& w) {
         const kvx::Tensor rows = w.rows(104);
         w.batch->attend(0, rows, {.k = &rows, .v = &rows, .return_lse = true}, counts);
       }},
      {"write", [](World& w) { w.sequences[1].write(1, 3, w.rows(30), w.rows(30)); }},
      {"accept", [](World& w) { w.batch->accept(drafted, paths); }},
      {"keep", [](World& w) { w.batch->keep(kept); }},
      {"reorder", [](World& w) { w.batch->reorder(order); }},
      {"save", [](World& w) { w.sequences[0].save(snapshot, w.ids); }},
      {"load", [](World& w) { w.cache.load(snapshot); }},
      {"publish", [](World& w) { w.sequences[0].publish(w.ids, "a salt of some length"); }},
      {"match", [](World& w) { w.cache.match(w.ids); }},
      {"queue",
       [](World& w) {
         const kvx::Tensor rows = w.rows(50);
         kvx::Queue queue;
         queue.attend(w.sequences[2], 1, rows, {.k = &rows, .v = &rows});
         queue.sync();
       }},
      {"copy_slots",
       [](World& w) {
         const kvx::Tensor pools[] = {w.pool.tensor()};
         kvx::ops::copy_slots(pools, {to, kvx::kInt64, {3}}, {from, kvx::kInt64, {3}});
       }},
  };
  for (const bool compact : {false, true}) {
    for (const auto& [name, call] : calls) fail_each_allocation(name, compact, call);
  }
}

TEST(a_failed_allocation_after_a_long_append_to_the_same_layer_is_an_error) {
  Floats x(300, 2, 32, 1);
  for (int64_t n = 0;; ++n) {
    kvx::Cache cache({.layers = {{2, {32, kvx::Format::kInt4}, {32, kvx::Format::kInt4}}}});
    kvx::Sequence sequence = cache.sequence();
    sequence.append(0, x.tensor(), x.tensor());
    sequence.attend(0, {x.values.data(), kvx::kFloat32, {1, 2, 32}});
    int64_t length = 300;
    allowed = n;
    try {
      sequence.append(0, x.tensor(), x.tensor());
      length = 600;
    } catch (const std::exception&) {
      // The length must then be as it was.
    }
    const bool reached = allowed.exchange(-1) < 0;
    system_is_full = false;
    CHECK(sequence.length() == length, "allocation ", n);
    CHECK(reached || (n > 0 && length == 600), n);
    if (!reached) return;
  }
}

TEST(a_failed_allocation_only_puts_off_a_compaction) {
  const test::Folder folder;
  Floats x(5000, 2, 32, 1), y(40, 2, 32, 2);
  for (int64_t n = 0;; ++n) {
    kvx::Cache cache({.layers = {{2, {32}, {32}}}, .memory_limit = 0, .spill_dir = folder.path});
    kvx::Sequence first = cache.sequence(), last = cache.sequence();
    first.append(0, x.tensor(), x.tensor());
    last.append(0, y.tensor(), y.tensor());
    const auto keys = [&] {
      const kvx::Tensor read = last.read(0).keys;
      return std::string(reinterpret_cast<char*>(read.bytes()), 4 * read.size());
    };
    const std::string before = keys();
    allowed = n;
    first.free();
    const bool reached = allowed.exchange(-1) < 0;
    CHECK(keys() == before, "allocation ", n);
    last.truncate(40);
    CHECK(keys() == before && cache.stats().free_blocks < 4, "after allocation ", n);
    CHECK(reached || n > 3, n);
    if (!reached) return;
  }
}

TEST(a_steady_decode_step_allocates_nothing) {
  for (const bool compact : {false, true}) {
    World world(compact);
    world.cache.reserve(100);
    Floats result(1, 2, 32, 3);
    const kvx::Tensor token = world.rows(1), out = result.tensor();
    const auto decode = [&] {
      for (int layer = 0; layer < 2; ++layer) {
        world.sequences[0].attend(layer, token, {.k = &token, .v = &token, .out = &out});
      }
    };
    for (int i = 0; i < 10; ++i) decode();
    const int64_t before = allocations;
    for (int i = 0; i < 10; ++i) decode();
    CHECK(allocations == before, allocations - before, compact ? " when compact" : "");
  }
}

TEST(a_step_by_sketches_survives_each_failed_allocation_and_then_needs_none) {
  Floats x(1000, 2, 32, 1), q(1, 2, 32, 2), expected(1, 2, 32, 3), result(1, 2, 32, 3);
  for (float& number : q.values) number *= 4;
  const kvx::Tensor token = q.tensor();
  for (int64_t n = -1;; ++n) {
    kvx::Cache cache({.layers = {{2, {32, kvx::Format::kInt8}, {32, kvx::Format::kInt8}}},
                      .block_size = 64,
                      .sparse = kvx::SparseOptions::sketch()});
    cache.reserve(1100);
    kvx::Sequence sequence = cache.sequence();
    sequence.append(0, x.tensor(), x.tensor());
    const kvx::Tensor out = n < 0 ? expected.tensor() : result.tensor();
    const auto decode = [&] { sequence.attend(0, token, {.k = &token, .v = &token, .out = &out}); };
    bool threw = false;
    allowed = n;
    try {
      decode();
    } catch (const std::exception&) {
      threw = true;
    }
    const bool reached = allowed.exchange(-1) < 0;
    system_is_full = false;
    if (threw) decode();
    CHECK(sequence.length() == 1001 && (n < 0 || result.values == expected.values), n);
    if (reached) continue;

    CHECK(*reinterpret_cast<int64_t*>(sequence.tokens_read(0)->bytes()) < 500, "it was dense");
    const int64_t before = allocations;
    for (int i = 0; i < 20; ++i) decode();
    CHECK(n > 0 && allocations == before, allocations - before);
    return;
  }
}

TEST(the_c_abi_reports_each_failed_allocation_and_decodes_with_none) {
  const kvx_layer_options layer = kvx_layer_defaults(2, 32);
  kvx_cache_options options = kvx_cache_defaults(1, &layer);
  options.format = "int8";
  Floats rows(1, 2, 32, 1), result = rows;
  int64_t shape[] = {1, 2, 32};
  const DLTensor token{rows.tensor().data, {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape, nullptr, 0};
  DLTensor out = token;
  out.data = result.tensor().data;
  kvx_attend_options step = kvx_attend_defaults();
  step.k = step.v = &token;

  kvx_cache* cache = nullptr;
  kvx_sequence* sequence = nullptr;
  const auto decode = [&] { return kvx_sequence_attend(sequence, 0, &token, &out, &step); };
  const auto until_it_works = [](const auto& call) {
    for (int64_t spared = 0;; ++spared) {
      allowed = spared;
      const kvx_status status = call();
      allowed = -1, system_is_full = false;
      if (status == KVX_OK) return spared;
      CHECK(status == KVX_ERROR_OUT_OF_MEMORY || status == KVX_ERROR_CACHE_FULL, kvx_last_error());
    }
  };
  CHECK(until_it_works([&] { return kvx_cache_create(&options, &cache); }) > 0);
  CHECK(until_it_works([&] { return kvx_sequence_create(cache, &sequence); }) > 0);
  CHECK(until_it_works(decode) > 0);
  CHECK(kvx_cache_reserve(cache, 2000) == KVX_OK);

  for (int i = 0; i < 1100; ++i) decode();
  const int64_t before = allocations;
  for (int i = 0; i < 500; ++i) CHECK(decode() == KVX_OK);
  CHECK(allocations == before, allocations - before);
  CHECK(kvx_sequence_free(sequence) == KVX_OK && kvx_cache_free(cache) == KVX_OK);
}
