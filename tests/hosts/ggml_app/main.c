/* Runs one attention node on a back end that stays stock, and on one that kvx serves. */
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <kvx/ggml_plugin.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { DIM = 64, CELLS = 1024, QUERIES = 9, HEADS = 4, RESULTS = DIM * QUERIES * HEADS };

static struct ggml_tensor* filled(struct ggml_context* context, enum ggml_type type, int rows,
                                  int heads, float frequency) {
  static float values[DIM * CELLS];
  for (int i = 0; i < DIM * rows * heads; ++i) values[i] = sinf(frequency * (i % 9973));
  struct ggml_tensor* const tensor = ggml_new_tensor_3d(context, type, DIM, rows, heads);
  ggml_quantize_chunk(type, values, tensor->data, 0, rows * heads, DIM, NULL);
  return tensor;
}

int main(void) {
  struct ggml_context* const context = ggml_init((struct ggml_init_params){8 << 20, NULL, false});
  struct ggml_tensor* const q = filled(context, GGML_TYPE_F32, QUERIES, HEADS, 0.37f);
  struct ggml_tensor* const k = filled(context, GGML_TYPE_Q8_0, CELLS, 1, 0.38f);
  struct ggml_tensor* const v = filled(context, GGML_TYPE_Q4_0, CELLS, 1, 0.39f);
  struct ggml_tensor* const node = ggml_flash_attn_ext(context, q, k, v, NULL, 0.125f, 0, 0);
  struct ggml_cgraph* const graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, node);

  const ggml_backend_t before = ggml_backend_cpu_init();
  if (!kvx_ggml_install() || !kvx_ggml_install()) return 1;
  const ggml_backend_t after = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);

  static float stock[RESULTS];
  float* const results = node->data;
  if (ggml_backend_graph_compute(before, graph) != GGML_STATUS_SUCCESS) return 2;
  memcpy(stock, results, sizeof stock);
  memset(results, 0, sizeof stock);
  if (ggml_backend_graph_compute(after, graph) != GGML_STATUS_SUCCESS) return 3;

  double error = 0, total = 0;
  for (int i = 0; i < RESULTS; ++i) {
    error += pow(results[i] - stock[i], 2);
    total += pow(stock[i], 2);
  }
  printf("%d %g\n", (int)kvx_ggml_served_nodes(), error / total);
  return 0;
}
