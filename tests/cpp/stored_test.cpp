// A seeded fuzzer of the snapshot and chunk readers, which is meant for the sanitized builds.
#include <cstring>
#include <random>

#include "base/checksum.h"
#include "check.h"
#include "files.h"
#include "model.h"
#include "persist/chunks.h"

namespace {

kvx::Cache make_cache() {
  return kvx::Cache({.layers = {{1, {32, kvx::Format::kInt8}, {32, kvx::Format::kInt4}, 6},
                                {1, {8}, {8, kvx::Format::kFp8}}},
                     .block_size = 4,
                     .memory_limit = 1 << 20,
                     .sink_tokens = 2,
                     .max_rollback = 3,
                     .model_id = "fuzzed",
                     .exact_tokens = kvx::ExactTokens{2, 3},
                     .sparse = kvx::SparseOptions{}});
}

void step(kvx::Sequence& sequence, int tokens) {
  for (const int layer : {0, 1}) {
    test::Floats x(tokens, 1, layer ? 8 : 32, tokens);
    const kvx::Tensor rows = x.tensor();
    sequence.attend(layer, rows, {.k = &rows, .v = &rows});
  }
}

// Mostly within the first `hot` bytes, and often with what JSON takes.
std::string mutated(std::string bytes, size_t hot, std::mt19937& random) {
  static const std::string words[] = {"0",  "1",  "7",  "-1", "2147483647", "9223372036854775807",
                                      "[",  "{",  "\"", ",",  "1e9",        "\\u0000",
                                      "[]", "{}", "",   "I8", "null",       "\xff"};
  for (int edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    size_t at = random() % (random() % 4 ? std::min(hot, bytes.size()) : bytes.size());
    switch (random() % 6) {
      case 0:
        bytes[at] ^= 1 << random() % 8;
        break;
      case 1:
        bytes.erase(at, random() % 2 ? random() % 40 : bytes.size());
        break;
      case 2:
        bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 80));
        break;
      default:
        if (random() % 4) at = std::min(bytes.find_first_of("0123456789", at), bytes.size() - 1);
        bytes.replace(at, 1, words[random() % std::size(words)]);
    }
  }
  return bytes;
}

// As one who means harm would: the header's checksum is right, so the checks behind it run.
std::string sealed(std::string header, const std::string& data) {
  constexpr size_t kDigitsAt = 36, kCoveredFrom = 52;
  if (header.size() >= kCoveredFrom) {
    const auto sum = kvx::Checksum().add(&header[kCoveredFrom], header.size() - kCoveredFrom);
    char digits[17];
    std::snprintf(digits, sizeof digits, "%016llx", static_cast<unsigned long long>(sum.value()));
    header.replace(kDigitsAt, 16, digits);
  }
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

}  // namespace

TEST(the_snapshot_reader_takes_any_bytes) {
  const test::Folder folder;
  kvx::Cache cache = make_cache();
  kvx::Sequence sequence = cache.sequence();
  step(sequence, 9);
  sequence.keep(std::vector<int64_t>{0, 1, 4, 8});
  step(sequence, 20);
  sequence.save(folder / "a", std::vector<int64_t>(24, 7));
  const std::string whole = test::read_file(folder / "a");
  uint64_t length;
  std::memcpy(&length, whole.data(), 8);
  const int64_t used = cache.stats().used_blocks;

  std::mt19937 random(1);
  int loaded = 0;
  for (int round = 0; round < 3000; ++round) {
    const bool is_sealed = round % 2;
    const std::string bytes = is_sealed ? sealed(mutated(whole.substr(8, length), length, random),
                                                 whole.substr(8 + length))
                                        : mutated(whole, length, random);
    test::write_file(folder / "b", bytes);
    try {
      kvx::inspect_snapshot(folder / "b");
      CHECK(is_sealed || bytes == whole, "inspect missed the damage of round ", round);
    } catch (const kvx::SnapshotError&) {
    }
    try {
      kvx::Sequence copy = cache.load(folder / "b");
      CHECK(is_sealed || bytes == whole, "load missed the damage of round ", round);
      step(copy, 5);
      ++loaded;
    } catch (const kvx::SnapshotError&) {
    }
    CHECK(cache.stats().used_blocks == used, "round ", round);
  }
  CHECK(loaded > 0 && loaded < 300, loaded);
}

TEST(the_chunk_reader_takes_any_bytes) {
  const std::vector<int64_t> tokens(17, 7);
  const std::string key(kvx::persist::kKeyBytes, 'k');
  kvx::Cache cache = make_cache();
  kvx::Sequence sequence = cache.sequence();
  step(sequence, 17);
  std::string whole(kvx::persist::chunk_bytes(cache, {0, 1}), 0);
  kvx::persist::export_chunk(sequence, {0, 1}, key, reinterpret_cast<std::byte*>(whole.data()));
  std::mt19937 random(2);
  for (int round = 0; round < 1000; ++round) {
    const std::string bytes = round ? mutated(whole, 64, random) : whole;
    const kvx::persist::Chunk chunks[] = {{{0, 1}, key, bytes}};
    CHECK(kvx::persist::import_chunks(cache, {tokens, "", {}}, chunks).empty() == (bytes == whole),
          round);
    CHECK(cache.stats().prefix_blocks == (bytes == whole ? 4 : 0), round);
    cache.clear();
  }
}

TEST(checksums_do_not_depend_on_the_pieces) {
  std::string bytes(200, 0);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i * 7);
  CHECK(kvx::Checksum().value() == 0xef46db3751d8e999);  // XXH64 of nothing
  for (size_t size = 0; size <= bytes.size(); ++size) {
    kvx::Checksum pieces;
    for (size_t at = 0, step = 1; at < size; at += step++) {
      pieces.add(&bytes[at], std::min(step, size - at));
    }
    CHECK(pieces.value() == kvx::Checksum().add(bytes.data(), size).value(), size);
  }
}
