// Caches, snapshots and prefixes.
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

LayerOptions layer_options(const Call& call, const kvx_layer_options* given, const char* format) {
  const kvx_layer_options own = call.options("layer_options", given);
  if (own.rotate < -1 || own.rotate > 1) {
    fail(call.function(), ": rotate is ", own.rotate, " but must be 1, 0, or -1 for the default.");
  }
  const auto encoding = [&](int64_t dim, const char* name, std::span<const float> scales) {
    return Encoding{dim,
                    parse_format(name ? name : call.string("format", format)),
                    {scales.begin(), scales.end()},
                    own.rotate < 0 ? std::nullopt : std::optional(own.rotate > 0)};
  };
  return {own.kv_heads,
          encoding(own.head_dim, own.key_format,
                   call.list("key_scales", own.key_scales, own.key_scale_count)),
          encoding(own.value_dim ? own.value_dim : own.head_dim, own.value_format,
                   call.list("value_scales", own.value_scales, own.value_scale_count)),
          own.window ? std::optional(own.window) : std::nullopt};
}

CacheOptions cache_options(const Call& call, const kvx_cache_options* given) {
  const kvx_cache_options own = call.options("options", given);
  check_within(call.function(), "layers", own.layers, 1, kMaxLayers);
  if (own.layer_option_count != 1 && own.layer_option_count != own.layers) {
    fail(call.function(), ": layer_option_count is ", own.layer_option_count, " but must be 1 or ",
         own.layers, ".");
  }
  CacheOptions options{.block_size = own.block_size,
                       .device = call.string("device", own.device),
                       .sink_tokens = own.sink_tokens,
                       .max_rollback = own.max_rollback,
                       .model_id = own.model_id ? own.model_id : "",
                       .spill_to_host = own.spill_to_host != 0,
                       .metal_queue = own.metal_queue};
  // The caller's version of the struct sets the array's stride.
  const size_t stride =
      own.layer_option_count == 1 ? 0 : call.required("layer_options", own.layer_options).size;
  for (int64_t layer = 0; layer < own.layers; ++layer) {
    const auto* const entry = reinterpret_cast<const char*>(own.layer_options) + layer * stride;
    options.layers.push_back(
        layer_options(call, reinterpret_cast<const kvx_layer_options*>(entry), own.format));
  }
  if (own.memory_limit != -1) options.memory_limit = own.memory_limit;
  if (own.spill_dir) options.spill_dir = own.spill_dir;
  if (own.exact_first != -1 || own.exact_last != -1)
    options.exact_tokens = {own.exact_first, own.exact_last};
  if (own.sparse) options.sparse = call.sparse(own.sparse);
  return options;
}

template <class T>
Tensor copy_of(std::vector<T>& values, DType dtype) {
  return clone_host({values.data(), dtype, {std::ssize(values)}});
}

std::string_view salt_of(const Call& call, const void* salt, int64_t bytes) {
  const std::span own = call.list("salt", static_cast<const char*>(salt), bytes);
  return {own.data(), own.size()};
}

}  // namespace

kvx_status kvx_cache_create(const kvx_cache_options* options, kvx_cache** cache) {
  return Call::run(__func__, [&](const Call& call) {
    call.create(cache, [&] { return Cache(cache_options(call, options)); });
  });
}

kvx_status kvx_cache_free(kvx_cache* cache) {
  return Call::run(__func__, [&](const Call& call) { call.take(cache); });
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
    call.clear("stats", stats);
    const Stats own = call.object(cache)->stats();
    *stats = {stats->size,       own.used_bytes,  own.resident_bytes, own.reserved_bytes,
              own.spilled_bytes, own.exact_bytes, own.used_blocks,    own.free_blocks,
              own.prefix_blocks, own.sequences,   own.prefix_hits,    own.prefix_hit_tokens};
  });
}

kvx_status kvx_cache_planes(kvx_cache* cache, int64_t layer, kvx_planes* keys, kvx_planes* values) {
  return Call::run(__func__, [&](const Call& call) {
    call.clear("keys", keys);
    call.clear("values", values);
    const auto describe = [](Planes& own, kvx_planes& described) {
      described.format = format_name(own.format).data();  // a literal, so it ends with a 0
      described.rotated = own.rotated;
      return own.static_scales.empty() ? std::nullopt
                                       : std::optional(copy_of(own.static_scales, kFloat32));
    };
    call.give({&keys->codes, &keys->scales, &keys->static_scales, &values->codes, &values->scales,
               &values->static_scales},
              [&] {
                Buffers own = call.object(cache)->buffers(layer);
                return tensors(own.keys.codes, own.keys.scales, describe(own.keys, *keys),
                               own.values.codes, own.values.scales, describe(own.values, *values));
              });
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

kvx_status kvx_cache_load(kvx_cache* cache, const char* path, kvx_sequence** sequence) {
  return Call::run(__func__, [&](const Call& call) {
    call.create(sequence, [&] { return call.object(cache)->load(call.string("path", path)); });
  });
}

kvx_status kvx_snapshot_tokens(const char* path, bool verify, kvx_tensor** tokens) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({tokens}, [&] {
      SnapshotInfo info = inspect_snapshot(call.string("path", path), verify);
      return tensors(info.tokens ? std::optional(copy_of(*info.tokens, kInt64)) : std::nullopt);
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
    call.create(sequence, [&] {
      return call.object(cache)->match(call.list("tokens", tokens, count),
                                       salt_of(call, salt, salt_bytes));
    });
  });
}
