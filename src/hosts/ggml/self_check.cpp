#include "hosts/ggml/self_check.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "hosts/ggml/scratch_context.h"

namespace kvx::ggml {
namespace {

struct Case {
  Type type;
  int64_t queries;
  float alibi = 0;
  float softcap = 0;
  bool has_sinks = false;
  bool lists_rows = false;
};

// One query takes kvx's decode kernel, and several its prefill kernel.
constexpr Case kCases[] = {
    {.type = Type::kF32, .queries = 1, .softcap = 1},
    {.type = Type::kF16, .queries = 1, .has_sinks = true},
    {.type = Type::kF16, .queries = 5, .alibi = 8},
    {.type = Type::kBF16, .queries = 5, .has_sinks = true, .lists_rows = true},
    {.type = Type::kQ8_0, .queries = 1, .lists_rows = true},
    {.type = Type::kQ8_0, .queries = 5},
    {.type = Type::kQ4_0, .queries = 1, .alibi = 4},
    {.type = Type::kQ4_0, .queries = 5, .softcap = 1},
};

constexpr int64_t kCheckedCells = 64;
constexpr int64_t kCheckedStreams = 2;

class CaseBuilder {
 public:
  explicit CaseBuilder(const Api& api) : api_(api), context_(api) {}

  Node* attention(const Case& checked) {
    constexpr int64_t kDim = 64, kHeads = 6, kKvHeads = 2;
    constexpr float kScale = 0.4f;
    const bool lists_rows = checked.lists_rows && api_.flash_attn_ext_rows;
    const int64_t pools = lists_rows ? 1 : kCheckedStreams;
    Node* const q = filled(Type::kF32, {kDim, checked.queries, kHeads, kCheckedStreams}, -1, 1);
    Node* const k = filled(checked.type, {kDim, kCheckedCells, kKvHeads, pools}, -1, 1);
    Node* const v = filled(checked.type, {kDim, kCheckedCells, kKvHeads, pools}, -1, 1);
    // Older releases want the queries padded to 64.
    Node* const mask = filled(Type::kF16, {kCheckedCells, 64, 1, kCheckedStreams}, -4, 0, true);
    Node* const node = lists_rows ? api_.flash_attn_ext_rows(context_.get(), q, k, v, mask, rows(),
                                                             kScale, checked.alibi, checked.softcap)
                                  : api_.flash_attn_ext(context_.get(), q, k, v, mask, kScale,
                                                        checked.alibi, checked.softcap);
    if (checked.has_sinks) {
      api_.flash_attn_ext_add_sinks(node, filled(Type::kF32, {kHeads, 1, 1, 1}, 1, 4));
    }
    return node;
  }

  Graph* graph_of(Node* node) const {
    Graph* const graph = api_.new_graph(context_.get());
    api_.build_forward_expand(graph, node);
    return graph;
  }

 private:
  Node* filled(Type type, std::array<int64_t, 4> sizes, float least, float greatest,
               bool hides_some = false) {
    const int64_t row_count = sizes[1] * sizes[2] * sizes[3];
    std::vector<float> values(row_count * sizes[0]);
    std::uniform_real_distribution<float> uniform(least, greatest);
    for (float& value : values) {
      value = hides_some && random_() % 4 == 0 ? -HUGE_VALF : uniform(random_);
    }
    Node* const node = context_.tensor(type, sizes);
    api_.quantize_chunk(type, values.data(), node->data, 0, row_count, sizes[0], nullptr);
    return node;
  }

  Node* rows() {
    Node* const node = context_.tensor(Type::kI32, {kCheckedCells, kCheckedStreams, 1, 1});
    std::generate_n(reinterpret_cast<int32_t*>(node->data), kCheckedCells * kCheckedStreams,
                    [&] { return static_cast<int32_t>(random_() % kCheckedCells); });
    return node;
  }

  const Api& api_;
  const ScratchContext context_;
  std::minstd_rand random_;
};

// ggml rounds the queries to the keys' type, so this is the bound that its own tests set.
bool agree(std::span<const float> expected, std::span<const float> actual) {
  constexpr double kMostSquaredError = 5e-4;
  double error = 0;
  double total = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    total += std::pow(expected[i], 2);
  }
  return error < kMostSquaredError * total;
}

}  // namespace

void check_against_stock(const Api& api, const Layout& layout, ComputeGraph stock,
                         Backend* backend) {
  for (const Case& checked : kCases) {
    CaseBuilder builder(api);
    Node* const node = builder.attention(checked);
    Graph* const graph = builder.graph_of(node);
    const std::span result(reinterpret_cast<float*>(node->data),
                           node->sizes[3] * node->strides[3] / sizeof(float));
    const Status status = stock(backend, graph);
    const std::vector<float> expected(result.begin(), result.end());
    std::ranges::fill(result, 0.0f);
    const Outcome outcome = compute_with_kvx(api, layout, stock, backend, graph);
    if (outcome.error) std::rethrow_exception(outcome.error);
    if (status != Status::kSuccess || outcome.served != 1 || !agree(expected, result)) {
      throw std::runtime_error(std::string("its attention differs from kvx's for a cache in ") +
                               api.type_name(checked.type));
    }
  }
}

}  // namespace kvx::ggml
