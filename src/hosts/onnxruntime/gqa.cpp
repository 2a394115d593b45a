// GroupQueryAttention, of the domain com.microsoft.
#include <vector>

#include "hosts/onnxruntime/attend.h"
#include "hosts/onnxruntime/gqa_cache.h"
#include "hosts/onnxruntime/gqa_step.h"
#include "hosts/onnxruntime/kernel.h"
#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {
namespace gqa {
namespace {

// Rotated queries stay float32, which the kernels would convert them to anyway.
Tensor rotated_queries(const Call& call, const Step& step) {
  const auto& shape = step.q.shape;
  const Tensor rotated = allocate(kFloat32, {shape[0], shape[1], shape[2], shape[3]});
  for (int64_t sequence = 0; sequence < shape[kBatch]; ++sequence) {
    const int64_t queries = step.sequences[sequence].queries;
    step.rotary->apply(call, tokens_of(rotated, sequence, 0, queries),
                       tokens_of(step.q, sequence, 0, queries), step.positions_of(sequence));
  }
  return rotated;
}

std::vector<Extent> extents_of(const Step& step, const CacheUpdate& cache) {
  std::vector<Extent> extents;
  for (int64_t sequence = 0; sequence < std::ssize(step.sequences); ++sequence) {
    const Growth& growth = step.sequences[sequence];
    const int64_t first = cache.first_token(sequence);
    extents.push_back({.queries = growth.queries,
                       .tokens = growth.length - first,
                       .offset = growth.start - first,
                       .first_column = first});
  }
  return extents;
}

class GqaKernel final : public Kernel {
 public:
  explicit GqaKernel(const Node& node) : settings_(node) {}

  void compute(const Call& call) const override {
    const Step step(call, settings_);
    const auto& shape = step.q.shape;
    const Tensor out =
        call.output(kOutput, {shape[kBatch], shape[kTokens], shape[kHeads] * shape[kDim]});
    const Tensor q = step.rotary ? rotated_queries(call, step) : step.q;
    const CacheUpdate cache(call, settings_, step);
    const Operands operands{.q = q,
                            .k = cache.keys(),
                            .v = cache.values(),
                            .out = split_heads("output", out, shape[kHeads]),
                            .mask = step.bias,
                            .sink_logits = step.sink_logits};
    attend(call, operands, settings_.rule, extents_of(step, cache));
    cache.finish();
  }

 private:
  Settings settings_;
};

}  // namespace
}  // namespace gqa

std::unique_ptr<Kernel> make_group_query_attention(const Node& node) {
  return std::make_unique<gqa::GqaKernel>(node);
}

}  // namespace kvx::ort
