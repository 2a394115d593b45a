// One ggml flash_attn_ext graph, made once and run many times.
#include <ggml-cpu.h>
#include <ggml.h>

#include <cmath>
#include <cstring>
#include <vector>

namespace {

struct Peer {
  ggml_context* context;
  ggml_cgraph* graph;
  ggml_cplan plan;
  ggml_tensor* out;
  std::vector<uint8_t> work;
};

ggml_type type_named(const char* name) {
  if (!std::strcmp(name, "float32")) return GGML_TYPE_F32;
  if (!std::strcmp(name, "float16")) return GGML_TYPE_F16;
  if (!std::strcmp(name, "bfloat16")) return GGML_TYPE_BF16;
  return std::strcmp(name, "q8_0") ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0;
}

}  // namespace

// q, k and v are [heads, tokens, dim], the layout in which ggml is fastest.
extern "C" Peer* peer_make(const char* format, const float* q, const float* k, const float* v,
                           int64_t query_heads, int64_t queries, int64_t kv_heads, int64_t tokens,
                           int64_t dim, bool causal, int threads) {
  ggml_cpu_init();
  const ggml_type type = type_named(format);
  const size_t bytes = 2 * kv_heads * tokens * ggml_row_size(type, dim) +
                       8 * query_heads * queries * dim + 2 * queries * tokens + (4 << 20);
  auto* peer = new Peer{ggml_init({bytes, nullptr, false})};
  ggml_context* context = peer->context;
  ggml_tensor* query = ggml_new_tensor_3d(context, GGML_TYPE_F32, dim, queries, query_heads);
  std::memcpy(query->data, q, ggml_nbytes(query));
  const auto quantized = [&](const float* values) {
    ggml_tensor* tensor = ggml_new_tensor_3d(context, type, dim, tokens, kv_heads);
    ggml_quantize_chunk(type, values, tensor->data, 0, tokens * kv_heads, dim, nullptr);
    return tensor;
  };
  ggml_tensor* mask = nullptr;
  if (causal) {
    mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, tokens, queries);
    auto* terms = static_cast<ggml_fp16_t*>(mask->data);
    for (int64_t i = 0; i < queries * tokens; ++i) {
      terms[i] = ggml_fp32_to_fp16(i % tokens <= i / tokens + tokens - queries ? 0 : -INFINITY);
    }
  }
  peer->out = ggml_flash_attn_ext(context, query, quantized(k), quantized(v), mask,
                                  1 / std::sqrt(static_cast<float>(dim)), 0, 0);
  peer->graph = ggml_new_graph(context);
  ggml_build_forward_expand(peer->graph, peer->out);
  peer->plan = ggml_graph_plan(peer->graph, threads, nullptr);
  peer->work.resize(peer->plan.work_size);
  peer->plan.work_data = peer->work.data();
  return peer;
}

// Returns [queries, query heads, dim].
extern "C" const float* peer_run(Peer* peer) {
  ggml_graph_compute(peer->graph, &peer->plan);
  return static_cast<const float*>(peer->out->data);
}

extern "C" void peer_free(Peer* peer) {
  ggml_free(peer->context);
  delete peer;
}
