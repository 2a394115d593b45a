// Snapshots and prefixes. Paths, salts and keys come as bytes, and token ids as an int64 array.
#include <nanobind/stl/map.h>

#include "bindings/parts.h"
#include "cache/private_api.h"
#include "persist/chunks.h"
#include "persist/fingerprint.h"
#include "persist/identity.h"
#include "persist/snapshot.h"

namespace kvx::python {
namespace {

using Ids = std::vector<std::pair<int64_t, int64_t>>;

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::string_view view_of(const Array& bytes) {
  return {reinterpret_cast<const char*>(bytes.tensor.bytes()),
          static_cast<size_t>(bytes.tensor.size())};
}

TokenIds ids_of(const Array& tokens) {
  return {reinterpret_cast<const int64_t*>(tokens.tensor.bytes()),
          static_cast<size_t>(tokens.tensor.size())};
}

Ids to_pairs(const std::vector<persist::ChunkId>& ids) {
  Ids pairs;
  for (const auto [index, group] : ids) pairs.emplace_back(index, group);
  return pairs;
}

template <class Target, class Body>
auto unlocked(const Target& target, const Body& body) {
  return Call("", device_of(target)).run(body);
}

void bind_snapshots(nb::module_& module) {
  define<4>(module, "save",
            [](Sequence& sequence, nb::bytes path, const Array* tokens,
               std::optional<std::string> model_id) {
              const std::string name(view_of(path));
              const auto ids = tokens ? std::optional(ids_of(*tokens)) : std::nullopt;
              unlocked(sequence, [&] {
                model_id ? persist::save_snapshot(sequence, name, ids, *model_id)
                         : sequence.save(name, ids);
              });
            });
  module.def("load", [](Cache& cache, nb::bytes path) {
    return unlocked(cache, [&, name = std::string(view_of(path))] { return cache.load(name); });
  });
  module.def("inspect", [](nb::bytes path, bool verify) {
    const SnapshotInfo info = Call("inspect").run(
        [&, name = std::string(view_of(path))] { return inspect_snapshot(name, verify); });
    return nb::make_tuple(info.bytes, info.metadata, info.tokens);
  });
  module.def("identity",
             [](Cache& cache) { return persist::prefix_identity(core::layout_of(cache)); });
  module.def("fingerprint", [](Object x) {
    Call call("model_id");
    const Tensor tensor = call.tensor("a weight", x);
    return call.run([&] { return persist::fingerprint(to_host(tensor)); });
  });
}

void bind_chunks(nb::module_& module) {
  module.def("chunk_tokens", persist::chunk_tokens);
  module.def("chunk_bytes", [](Cache& cache, int64_t index, int64_t group) {
    return persist::chunk_bytes(cache, {index, group});
  });
  module.def("is_required", [](Cache& cache, int64_t index, int64_t group) {
    return persist::is_required(cache, {index, group});
  });
  module.def("held_chunks", [](Sequence& sequence, const Array& tokens) {
    return unlocked(sequence,
                    [&] { return to_pairs(persist::held_chunks(sequence, ids_of(tokens))); });
  });
  module.def("export_chunk",
             [](Cache& cache, Sequence& sequence, int64_t index, int64_t group, nb::bytes key) {
               const nb::bytes chunk(nullptr, persist::chunk_bytes(cache, {index, group}));
               auto* const to = reinterpret_cast<std::byte*>(const_cast<char*>(chunk.c_str()));
               unlocked(sequence, [&, name = view_of(key)] {
                 persist::export_chunk(sequence, {index, group}, name, to);
               });
               return chunk;
             });
  module.def("lacking_chunks", [](Cache& cache, const Array& tokens, nb::bytes salt) {
    return unlocked(cache, [&, own = view_of(salt)] {
      return to_pairs(persist::lacking_chunks(cache, ids_of(tokens), own));
    });
  });
  module.def("wanted_chunks", [](Cache& cache, const Array& tokens, nb::bytes salt, Ids pairs) {
    std::vector<persist::ChunkId> offered;
    for (const auto& [index, group] : pairs) offered.push_back({index, group});
    return unlocked(cache, [&, own = view_of(salt)] {
      return to_pairs(persist::wanted_chunks(cache, ids_of(tokens), own, offered));
    });
  });
  module.def("import_chunks", [](Cache& cache, const Array& tokens, nb::bytes salt, Ids pairs,
                                 std::vector<nb::bytes> keys, std::vector<Array> contents) {
    std::vector<persist::Chunk> chunks;
    for (size_t i = 0; i < pairs.size(); ++i) {
      chunks.push_back(
          {{pairs[i].first, pairs[i].second}, view_of(keys.at(i)), view_of(contents.at(i))});
    }
    return unlocked(cache, [&, own = view_of(salt)] {
      return to_pairs(persist::import_chunks(cache, ids_of(tokens), own, chunks));
    });
  });
}

}  // namespace

void bind_persist(nb::module_& module) {
  bind_snapshots(module);
  bind_chunks(module);
  module.def("publish", [](Sequence& sequence, const Array& tokens, nb::bytes salt) {
    unlocked(sequence, [&, own = view_of(salt)] { sequence.publish(ids_of(tokens), own); });
  });
  module.def("match", [](Cache& cache, const Array& tokens, nb::bytes salt) {
    return unlocked(cache, [&, own = view_of(salt)] { return cache.match(ids_of(tokens), own); });
  });
}

}  // namespace kvx::python
