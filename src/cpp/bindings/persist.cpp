// Snapshots and prefixes. Paths, salts and keys come as bytes, and token ids as an int64 array.
#include <nanobind/stl/map.h>

#include "base/checksum.h"
#include "bindings/parts.h"
#include "cache/prefix/stops.h"
#include "cache/private_api.h"
#include "persist/chunks.h"
#include "persist/fingerprint.h"
#include "persist/identity.h"
#include "persist/snapshot.h"

namespace kvx::python {
namespace {

// Python names a chunk by the pair of its index and its part.
using ChunkPairs = std::vector<std::pair<int64_t, int64_t>>;

// This needs the GIL, but its result can be read without.
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::string_view view_of(const Array& bytes) {
  return {reinterpret_cast<const char*>(bytes.tensor.bytes()),
          static_cast<size_t>(bytes.tensor.size())};
}

TokenIds ids_of(const Array& tokens) {
  return {reinterpret_cast<const int64_t*>(tokens.tensor.bytes()),
          static_cast<size_t>(tokens.tensor.size())};
}

persist::Prefix prefix_of(const Array& tokens, const nb::bytes& salt, const nb::bytes& frames) {
  return {
      ids_of(tokens), view_of(salt), {static_cast<const uint8_t*>(frames.data()), frames.size()}};
}

ChunkPairs to_pairs(const std::vector<persist::ChunkId>& ids) {
  ChunkPairs pairs;
  for (const auto [index, part] : ids) pairs.emplace_back(index, part);
  return pairs;
}

std::vector<persist::ChunkId> from_pairs(const ChunkPairs& pairs) {
  std::vector<persist::ChunkId> ids;
  for (const auto& [index, part] : pairs) ids.push_back({index, part});
  return ids;
}

nb::bytes to_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// A `model_id` replaces the cache's.
void save(Sequence& sequence, nb::bytes path, const Array* tokens, const Metadata& metadata,
          std::optional<std::string> model_id, nb::bytes state) {
  const std::string file(view_of(path));
  const std::string_view state_bytes = view_of(state);
  std::optional<TokenIds> ids;
  if (tokens) ids = ids_of(*tokens);
  Call("save", device_of(sequence)).run([&] {
    const std::string id = model_id.value_or(core::layout_of(sequence).model_id);
    persist::save_snapshot(sequence, file, {ids, metadata, id, state_bytes});
  });
}

nb::tuple load(Cache& cache, nb::bytes path) {
  const std::string file(view_of(path));
  std::string state;
  const Call call("load", device_of(cache));
  const Sequence sequence = call.run([&] { return persist::load_snapshot(cache, file, state); });
  return nb::make_tuple(sequence, to_bytes(state));
}

nb::tuple inspect(nb::bytes path, bool verify) {
  const std::string file(view_of(path));
  const SnapshotInfo info = Call("inspect").run([&] { return inspect_snapshot(file, verify); });
  return nb::make_tuple(info.bytes, info.metadata, info.tokens);
}

auto fingerprint_of(Object weight) {
  Call call("model_id");
  const Tensor tensor = call.tensor("a weight", weight);
  return call.run([&] { return persist::fingerprint(to_host(tensor)); });
}

// An empty `state` makes no stop.
void publish(Sequence& sequence, const Array& tokens, nb::bytes salt,
             const std::vector<int64_t>& window_ends, nb::bytes state) {
  const std::string_view salt_bytes = view_of(salt);
  const std::string_view state_bytes = view_of(state);
  Call("publish", device_of(sequence)).run([&] {
    core::PublishOptions options{.window_ends = window_ends};
    if (!state_bytes.empty()) options.state = std::make_shared<const std::string>(state_bytes);
    core::publish_with(sequence, ids_of(tokens), salt_bytes, options);
  });
}

nb::tuple resume(Cache& cache, const Array& tokens, nb::bytes salt, bool needs_stop,
                 const std::vector<std::pair<int64_t, int64_t>>& unsplit) {
  const Call call("match", device_of(cache));
  const std::string_view salt_bytes = view_of(salt);
  const core::ResumeOptions options{.needs_stop = needs_stop, .unsplit = unsplit};
  core::State state;
  const Sequence sequence =
      call.run([&] { return core::resume(cache, ids_of(tokens), salt_bytes, options, state); });
  return nb::make_tuple(sequence, state ? to_bytes(*state) : nb::bytes("", 0));
}

int64_t known_length(Cache& cache, const Array& tokens, nb::bytes salt) {
  const std::string_view salt_bytes = view_of(salt);
  return Call("match").run([&] { return core::known_length(cache, ids_of(tokens), salt_bytes); });
}

void forget(Cache& cache, std::optional<nb::bytes> salt, nb::bytes separator) {
  std::optional<std::string_view> salt_bytes;
  if (salt) salt_bytes = view_of(*salt);
  const std::string_view separator_bytes = view_of(separator);
  Call("delete").run([&] { core::forget_prefixes(cache, salt_bytes, separator_bytes); });
}

Sequence match(Cache& cache, const Array& tokens, nb::bytes salt) {
  const Call call("match", device_of(cache));
  const std::string_view salt_bytes = view_of(salt);
  return call.run([&] { return cache.match(ids_of(tokens), salt_bytes); });
}

ChunkPairs list_held_chunks(Sequence& sequence, const Array& tokens) {
  const Call call("publish", device_of(sequence));
  return to_pairs(call.run([&] { return persist::held_chunks(sequence, ids_of(tokens)); }));
}

nb::bytes export_one_chunk(Cache& cache, Sequence& sequence, int64_t index, int64_t part,
                           nb::bytes key, nb::bytes header) {
  const Call call("publish", device_of(sequence));
  const std::string_view key_bytes = view_of(key);
  // Python lets the maker of a bytes object fill it, which saves a copy.
  const nb::bytes chunk(nullptr, header.size() + persist::chunk_bytes(cache, {index, part}));
  char* const start = const_cast<char*>(chunk.c_str());
  auto* const contents =
      reinterpret_cast<std::byte*>(std::ranges::copy(view_of(header), start).out);
  call.run([&] { persist::export_chunk(sequence, {index, part}, key_bytes, contents); });
  return chunk;
}

nb::bytes copy_frames(Sequence& sequence) {
  const Call call("publish", device_of(sequence));
  const std::vector<uint8_t> frames = call.run([&] { return persist::frames_of(sequence); });
  return nb::bytes(frames.data(), frames.size());
}

ChunkPairs list_lacking_chunks(Cache& cache, const Array& tokens, nb::bytes salt,
                               nb::bytes frames) {
  const Call call("match", device_of(cache));
  const persist::Prefix prefix = prefix_of(tokens, salt, frames);
  return to_pairs(call.run([&] { return persist::lacking_chunks(cache, prefix); }));
}

ChunkPairs list_wanted_chunks(Cache& cache, const Array& tokens, nb::bytes salt, nb::bytes frames,
                              const ChunkPairs& offered) {
  const Call call("match", device_of(cache));
  const persist::Prefix prefix = prefix_of(tokens, salt, frames);
  const std::vector<persist::ChunkId> ids = from_pairs(offered);
  return to_pairs(call.run([&] { return persist::wanted_chunks(cache, prefix, ids); }));
}

ChunkPairs import_all_chunks(Cache& cache, const Array& tokens, nb::bytes salt, nb::bytes frames,
                             const ChunkPairs& pairs, const std::vector<nb::bytes>& keys,
                             const std::vector<Array>& contents) {
  const Call call("match", device_of(cache));
  const persist::Prefix prefix = prefix_of(tokens, salt, frames);
  const std::vector<persist::ChunkId> ids = from_pairs(pairs);
  std::vector<persist::Chunk> chunks;
  for (size_t i = 0; i < ids.size(); ++i) {
    chunks.push_back({ids[i], view_of(keys.at(i)), view_of(contents.at(i))});
  }
  return to_pairs(call.run([&] { return persist::import_chunks(cache, prefix, chunks); }));
}

}  // namespace

void bind_persist(nb::module_& module) {
  define(module, "save", save);
  module.def("load", load);
  module.def("inspect", inspect);
  module.def("fingerprint", fingerprint_of);
  module.def("checksum",
             [](nb::bytes data) { return Checksum().add(data.data(), data.size()).value(); });
  module.def("identity",
             [](Cache& cache) { return persist::prefix_identity(core::layout_of(cache)); });
  module.def("former_model_id", persist::former_model_id);
  module.def("publish", publish);
  module.def("match", match);
  module.def("resume", resume);
  module.def("known_length", known_length);
  module.def("forget", forget, "cache"_a, "salt"_a.none(), "separator"_a);

  module.def("chunk_tokens", persist::chunk_tokens);
  module.def("chunk_bytes", [](Cache& cache, int64_t index, int64_t part) {
    return persist::chunk_bytes(cache, {index, part});
  });
  module.def("is_required", [](Cache& cache, int64_t index, int64_t part) {
    return persist::is_required(cache, {index, part});
  });
  module.def("frames_size", persist::frames_size);
  module.def("frames_of", copy_frames);
  module.def("held_chunks", list_held_chunks);
  module.def("export_chunk", export_one_chunk);
  module.def("lacking_chunks", list_lacking_chunks);
  module.def("wanted_chunks", list_wanted_chunks);
  module.def("import_chunks", import_all_chunks);
}

}  // namespace kvx::python
