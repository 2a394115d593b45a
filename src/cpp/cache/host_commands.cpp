// The functions of kvx/metal.h, with which a host program runs kvx in its own command buffers.
#include "backend/limits.h"
#include "backend/no_wait.h"
#include "base/message.h"
#include "cache/handles.h"
#include "cache/private_api.h"
#include "kvx/metal.h"

namespace kvx {

std::shared_ptr<const CommandHost> core::borrow_metal_commands(void* command_buffer,
                                                               void* encoder) {
  Device& device = get_device(parse_device("metal"));
  if (!command_buffer) fail("the command buffer is null. Pass the one to encode into.");
  return device.borrow_commands(command_buffer, encoder);
}

struct ScopedMetalCommands::State {
  explicit State(std::shared_ptr<const CommandHost> lender) : host(std::move(lender)) {}

  const std::shared_ptr<const CommandHost> host;
  NoWait request{host.get()};
  const ScopedNoWait scope{&request};
};

ScopedMetalCommands::ScopedMetalCommands(void* command_buffer, void* encoder)
    : state_(std::make_unique<State>(core::borrow_metal_commands(command_buffer, encoder))) {}

ScopedMetalCommands::~ScopedMetalCommands() = default;

std::vector<Tensor> metal_buffers(const Cache& handle) {
  core::CacheState& cache = core::cache_of(handle);
  const auto lock = cache.enter();
  std::vector<Tensor> buffers;
  cache.storage().manager().list_buffers(buffers);
  for (int shape = 0; shape < cache.exact().shapes(); ++shape) {
    cache.exact().shape_storage(shape).manager().list_buffers(buffers);
  }
  return buffers;
}

void compile_pipelines(const Cache& handle, const CompileOptions& options) {
  core::CacheState& cache = core::cache_of(handle);
  const std::vector<LayerLayout>& layers = cache.layout().layers;
  check_within("compile", "query_heads", options.query_heads, 1, kMaxHeads);
  check_within("compile", "queries", options.queries, 1, kMaxTokens);
  for (const LayerLayout& layer : layers) {
    if (options.query_heads % layer.keys.heads == 0) continue;
    fail("compile: query_heads is ", options.query_heads, " but must be a multiple of a layer's ",
         layer.keys.heads, " KV heads.");
  }
  const auto lock = cache.enter();
  KVCacheManager& manager = cache.storage().manager();
  const Segment segment{.end = options.queries, .count = options.queries};
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    const LayerPlanes planes = manager.planes(layer);
    const AttendJob job{
        .keys = planes.keys,
        .values = planes.values,
        .segments = {&segment, 1},
        .query_heads = static_cast<int>(options.query_heads),
        .rule = {.softcap = options.has_softcap ? 1.0f : 0.0f,
                 .mask_tokens = options.has_mask,
                 .alibi_heads = options.has_alibi,
                 .sinks = layers[layer].shift ? SinkPart::kExcept : SinkPart::kNone},
        .precision = layers[layer].precision};
    std::optional<LayerPlanes> copies;
    if (layers[layer].has_exact_copy) copies = cache.exact().planes(layer);
    manager.compile(job, copies ? &*copies : nullptr);
  }
}

}  // namespace kvx
