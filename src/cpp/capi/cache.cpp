// Caches, snapshots and prefixes.
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

std::optional<Rope> shift_of(const Call& call, const kvx_layer_options& fields) {
  check_within(call.function(), "shift", fields.shift, KVX_SHIFT_NONE, KVX_SHIFT_INTERLEAVED);
  check_within(call.function(), "rope_frequency_count", fields.rope_frequency_count, 0, kMaxDim);
  const auto frequencies =
      call.list("rope_frequencies", fields.rope_frequencies, fields.rope_frequency_count);
  if (fields.shift != KVX_SHIFT_NONE) {
    return Rope{{frequencies.begin(), frequencies.end()}, fields.shift == KVX_SHIFT_INTERLEAVED};
  }
  if (frequencies.empty()) return std::nullopt;
  fail(call.function(), ": rope_frequencies is given, but shift is 0. Set it to KVX_SHIFT_HALF or",
       " KVX_SHIFT_INTERLEAVED.");
}

LayerOptions layer_options(const Call& call, const kvx_layer_options* given,
                           const char* cache_format) {
  const kvx_layer_options fields = call.options("layer_options", given, kvx_layer_defaults(0, 0));
  if (fields.rotate < -1 || fields.rotate > 1) {
    fail(call.function(), ": rotate is ", fields.rotate,
         " but must be 1, 0, or -1 for the default.");
  }
  const auto encoding = [&](int64_t dim, const char* format, std::span<const float> scales) {
    Encoding result{.dim = dim,
                    .format = parse_format(call.string("format", format ? format : cache_format)),
                    .static_scales = {scales.begin(), scales.end()}};
    if (fields.rotate != -1) result.rotate = fields.rotate == 1;
    return result;
  };
  const auto key_scales = call.list("key_scales", fields.key_scales, fields.key_scale_count);
  const auto value_scales =
      call.list("value_scales", fields.value_scales, fields.value_scale_count);
  const int64_t value_dim = unless(fields.value_dim, 0).value_or(fields.head_dim);
  return {.kv_heads = fields.kv_heads,
          .keys = encoding(fields.head_dim, fields.key_format, key_scales),
          .values = encoding(value_dim, fields.value_format, value_scales),
          .window = unless(fields.window, 0),
          .shift = shift_of(call, fields)};
}

std::vector<LayerOptions> all_layer_options(const Call& call, const kvx_cache_options& cache) {
  check_within(call.function(), "layers", cache.layers, 1, kMaxLayers);
  if (cache.layer_option_count != 1 && cache.layer_option_count != cache.layers) {
    fail(call.function(), ": layer_option_count is ", cache.layer_option_count,
         " but must be 1 or ", cache.layers, ".");
  }
  std::vector<LayerOptions> layers(cache.layers,
                                   layer_options(call, cache.layer_options, cache.format));
  // The entries are of the caller's version, so their own size is the array's stride.
  const size_t stride = cache.layer_options->size;
  const char* const bytes = reinterpret_cast<const char*>(cache.layer_options);
  for (int64_t layer = 1; layer < cache.layer_option_count; ++layer) {
    const auto* const entry = reinterpret_cast<const kvx_layer_options*>(bytes + layer * stride);
    if (entry->size != stride) {
      fail(call.function(), ": the size field of layer_options is ", entry->size, " in entry ",
           layer, ", but ", stride, " in the first. Start each from kvx_layer_defaults.");
    }
    layers[layer] = layer_options(call, entry, cache.format);
  }
  return layers;
}

CacheOptions cache_options(const Call& call, const kvx_cache_options* given) {
  const kvx_cache_options fields = call.options("options", given, kvx_cache_defaults(0, nullptr));
  CacheOptions options{.layers = all_layer_options(call, fields),
                       .block_size = fields.block_size,
                       .device = call.string("device", fields.device),
                       .memory_limit = unless(fields.memory_limit, -1),
                       .sink_tokens = fields.sink_tokens,
                       .max_rollback = fields.max_rollback,
                       .spill_to_host = fields.spill_to_host != 0,
                       .metal_queue = fields.metal_queue};
  if (fields.spill_dir) options.spill_dir = fields.spill_dir;
  if (fields.precision) options.precision = parse_precision(fields.precision);
  if (fields.model_id) options.model_id = fields.model_id;
  if (fields.exact_first != -1 || fields.exact_last != -1) {
    options.exact_tokens = {fields.exact_first, fields.exact_last};
  }
  if (fields.sparse) options.sparse = call.sparse(fields.sparse);
  return options;
}

template <class T>
Tensor copy_to_tensor(std::vector<T>& values, DType dtype) {
  return clone_host({values.data(), dtype, {std::ssize(values)}});
}

std::optional<Tensor> static_scales_of(Planes& planes) {
  if (planes.static_scales.empty()) return std::nullopt;
  return copy_to_tensor(planes.static_scales, kFloat32);
}

void describe_format(const Planes& planes, kvx_planes& described) {
  // A format's name is a string literal, so it ends with a 0 and lasts for good.
  described.format = format_name(planes.format).data();
  described.rotated = planes.rotated;
}

std::string_view salt_of(const Call& call, const void* salt, int64_t salt_bytes) {
  const std::span bytes = call.list("salt", static_cast<const char*>(salt), salt_bytes);
  return {bytes.data(), bytes.size()};
}

}  // namespace

kvx_status kvx_cache_create(const kvx_cache_options* options, kvx_cache** cache) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(cache, [&] { return Cache(cache_options(call, options)); });
  });
}

kvx_status kvx_cache_free(kvx_cache* cache) {
  return Call::run(__func__, [&](const Call& call) { call.release(cache); });
}

kvx_status kvx_cache_reserve(kvx_cache* cache, int64_t tokens) {
  return Call::run(__func__, [&](const Call& call) { call.object(cache)->reserve(tokens); });
}

kvx_status kvx_cache_clear(kvx_cache* cache) {
  return Call::run(__func__, [&](const Call& call) { call.object(cache)->clear(); });
}

kvx_status kvx_cache_release_memory(kvx_cache* cache, bool spill, int64_t* released_bytes) {
  return Call::run(__func__, [&](const Call& call) {
    const int64_t bytes = call.object(cache)->release_memory(spill);
    if (released_bytes) *released_bytes = bytes;
  });
}

kvx_status kvx_cache_stats(kvx_cache* cache, kvx_stats* stats) {
  return Call::run(__func__, [&](const Call& call) {
    call.clear_struct("stats", stats);
    const Stats figures = call.object(cache)->stats();
    write_struct(stats, {.used_bytes = figures.used_bytes,
                         .resident_bytes = figures.resident_bytes,
                         .reserved_bytes = figures.reserved_bytes,
                         .spilled_bytes = figures.spilled_bytes,
                         .exact_bytes = figures.exact_bytes,
                         .used_blocks = figures.used_blocks,
                         .free_blocks = figures.free_blocks,
                         .prefix_blocks = figures.prefix_blocks,
                         .sequences = figures.sequences,
                         .prefix_hits = figures.prefix_hits,
                         .prefix_hit_tokens = figures.prefix_hit_tokens,
                         .available_tokens = figures.available_tokens.value_or(-1)});
  });
}

kvx_status kvx_cache_planes(kvx_cache* cache, int64_t layer, kvx_planes* keys, kvx_planes* values) {
  return Call::run(__func__, [&](const Call& call) {
    call.clear_struct("keys", keys);
    call.clear_struct("values", values);
    Buffers buffers = call.object(cache)->buffers(layer);
    kvx_planes key_planes{};
    kvx_planes value_planes{};
    describe_format(buffers.keys, key_planes);
    describe_format(buffers.values, value_planes);
    // Every version has these tensors. One in a later field must be made only for a caller whose
    // struct has that field, as no other could free it.
    const auto results = {&key_planes.codes,   &key_planes.scales,   &key_planes.static_scales,
                          &value_planes.codes, &value_planes.scales, &value_planes.static_scales};
    call.return_tensors(results, [&] {
      return tensor_list(buffers.keys.codes, buffers.keys.scales, static_scales_of(buffers.keys),
                         buffers.values.codes, buffers.values.scales,
                         static_scales_of(buffers.values));
    });
    write_struct(keys, key_planes);
    write_struct(values, value_planes);
  });
}

kvx_status kvx_cache_generation(kvx_cache* cache, uint64_t* generation) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("generation", generation) = call.object(cache)->generation();
  });
}

kvx_status kvx_sequence_save(kvx_sequence* sequence, const char* path, const int64_t* tokens,
                             int64_t count) {
  return Call::run(__func__, [&](const Call& call) {
    const TokenIds ids = call.list("tokens", tokens, count);
    call.object(sequence)->save(call.string("path", path),
                                tokens ? std::optional(ids) : std::nullopt);
  });
}

kvx_status kvx_sequence_save_with_metadata(kvx_sequence* sequence, const char* path,
                                           const int64_t* tokens, int64_t count,
                                           const char* const* keys, const char* const* values,
                                           int64_t entries) {
  return Call::run(__func__, [&](const Call& call) {
    const TokenIds ids = call.list("tokens", tokens, count);
    const auto key_list = call.list("keys", keys, entries);
    const auto value_list = call.list("values", values, entries);
    Metadata metadata;
    for (int64_t i = 0; i < entries; ++i) {
      if (!metadata
               .emplace(call.string("a key", key_list[i]), call.string("a value", value_list[i]))
               .second) {
        fail(call.function(), ": entry ", i, " repeats a key. Give each once.");
      }
    }
    call.object(sequence)->save(call.string("path", path),
                                tokens ? std::optional(ids) : std::nullopt, metadata);
  });
}

kvx_status kvx_cache_load(kvx_cache* cache, const char* path, kvx_sequence** sequence) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(sequence,
                       [&] { return call.object(cache)->load(call.string("path", path)); });
  });
}

kvx_status kvx_snapshot_tokens(const char* path, bool verify, kvx_tensor** tokens) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({tokens}, [&] {
      SnapshotInfo info = inspect_snapshot(call.string("path", path), verify);
      std::optional<Tensor> ids;
      if (info.tokens) ids = copy_to_tensor(*info.tokens, kInt64);
      return tensor_list(ids);
    });
  });
}

kvx_status kvx_snapshot_metadata(const char* path, const char* key, kvx_tensor** value) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({value}, [&] {
      Metadata metadata = inspect_snapshot(call.string("path", path), false).metadata;
      std::optional<Tensor> bytes;
      if (const auto found = metadata.find(call.string("key", key)); found != metadata.end()) {
        bytes = clone_host({found->second.data(), kUInt8, {std::ssize(found->second) + 1}});
      }
      return tensor_list(bytes);
    });
  });
}

kvx_status kvx_sequence_publish(kvx_sequence* sequence, const int64_t* tokens, int64_t count,
                                const void* salt, int64_t salt_bytes) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->publish(call.list("tokens", tokens, count),
                                   salt_of(call, salt, salt_bytes));
  });
}

kvx_status kvx_cache_match(kvx_cache* cache, const int64_t* tokens, int64_t count, const void* salt,
                           int64_t salt_bytes, kvx_sequence** sequence) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(sequence, [&] {
      return call.object(cache)->match(call.list("tokens", tokens, count),
                                       salt_of(call, salt, salt_bytes));
    });
  });
}
