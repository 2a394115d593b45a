// Cache. Its snapshots and prefixes are in persist.cpp.
#include "kvx/cache.h"

#include "bindings/parts.h"

namespace kvx::python {
namespace {

void make_cache(Cache* self, std::vector<LayerOptions> layers, int64_t block_size,
                std::string device, std::optional<int64_t> memory_limit, int64_t sink_tokens,
                int64_t max_rollback, std::optional<nb::bytes> spill_dir, std::string model_id,
                std::optional<std::pair<int64_t, int64_t>> exact_tokens,
                std::optional<SparseOptions> sparse, bool spill_to_host,
                std::optional<std::string> precision) {
  CacheOptions options{.layers = std::move(layers),
                       .block_size = block_size,
                       .device = std::move(device),
                       .memory_limit = memory_limit,
                       .sink_tokens = sink_tokens,
                       .max_rollback = max_rollback,
                       .model_id = std::move(model_id),
                       .sparse = sparse,
                       .spill_to_host = spill_to_host};
  if (spill_dir) options.spill_dir.emplace(spill_dir->c_str(), spill_dir->size());
  if (precision) options.precision = parse_precision(*precision);
  if (exact_tokens) options.exact_tokens = {exact_tokens->first, exact_tokens->second};
  // The first cache on a GPU opens it, and waits for a test of its kernels.
  const ReleasedGil released;
  new (self) Cache(options);
}

Batch make_batch(Cache& self, const std::vector<Sequence>& sequences) {
  return Call("batch").run([&] { return self.batch(sequences); });
}

int64_t release_memory(Cache& self, Object spill) {
  const Call call("release_memory", device_of(self));
  const bool spills = call.flag("spill", spill);
  return call.run([&] { return self.release_memory(spills); });
}

nb::dict planes_by_name(Planes planes) {
  nb::dict fields;
  fields["codes"] = Array{std::move(planes.codes)};
  fields["scales"] = to_python(std::move(planes.scales));
  fields["static_scales"] = planes.static_scales;
  fields["format"] = format_name(planes.format);
  fields["rotated"] = planes.rotated;
  return fields;
}

nb::tuple get_buffers(Cache& self, Object layer) {
  const Call call("buffers", device_of(self));
  const int64_t layer_index = call.integer("layer", layer);
  Buffers buffers = call.run([&] { return self.buffers(layer_index); });
  return nb::make_tuple(planes_by_name(std::move(buffers.keys)),
                        planes_by_name(std::move(buffers.values)));
}

nb::dict get_stats(Cache& self) {
  const Stats stats = Call("stats").run([&] { return self.stats(); });
  nb::dict fields;
  fields["used_bytes"] = stats.used_bytes;
  fields["resident_bytes"] = stats.resident_bytes;
  fields["reserved_bytes"] = stats.reserved_bytes;
  fields["used_blocks"] = stats.used_blocks;
  fields["free_blocks"] = stats.free_blocks;
  fields["sequences"] = stats.sequences;
  fields["spilled_bytes"] = stats.spilled_bytes;
  fields["prefix_blocks"] = stats.prefix_blocks;
  fields["prefix_hits"] = stats.prefix_hits;
  fields["prefix_hit_tokens"] = stats.prefix_hit_tokens;
  fields["exact_bytes"] = stats.exact_bytes;
  fields["available_tokens"] = stats.available_tokens;
  return fields;
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<Cache> type(module, "Cache");
  destroy_without_gil(type);
  type.def("__init__", make_cache, nb::kw_only(), "layers"_a, "block_size"_a, "device"_a,
           "memory_limit"_a.none(), "sink_tokens"_a, "max_rollback"_a, "spill_dir"_a.none(),
           "model_id"_a, "exact_tokens"_a.none(), "sparse"_a.none(), "spill_to_host"_a,
           "precision"_a.none());
  define_waiting(type, "sequence", &Cache::sequence);
  type.def("batch", make_batch);
  type.def("clear", [](Cache& self) { Call("clear", device_of(self)).run([&] { self.clear(); }); });
  define_waiting(type, "generation", &Cache::generation);
  type.def("stats", get_stats);
  define_with_integer(type, "reserve", "tokens", std::mem_fn(&Cache::reserve));
  define(type, "release_memory", release_memory);
  define(type, "buffers", get_buffers);

  module.def("exact_tokens", [](const Cache& cache) {
    const ExactTokens exact = core::layout_of(cache).exact;
    return std::pair(exact.first, exact.last);
  });
  module.def("can_attend_to_latents",
             [](const Cache& cache) { return core::can_attend_to_latents(cache); });
  module.def("has_lost_tokens", [](const Cache& cache) {
    const ReleasedGil released;
    return core::has_lost_tokens(cache);
  });
  module.def("precisions", [](const Cache& cache) {
    std::vector<std::string_view> names;
    for (const LayerLayout& layer : core::layout_of(cache).layers)
      names.push_back(precision_name(layer.precision));
    return names;
  });
  module.def("steady_bytes", [](const Cache& cache, int64_t tokens) {
    return core::layout_of(cache).steady_bytes(tokens);
  });
}

}  // namespace kvx::python
