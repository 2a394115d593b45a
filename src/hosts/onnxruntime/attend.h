// Attention as ONNX Runtime's operators define it, made of calls of ops::paged_attention.
#pragma once

#include <optional>
#include <span>

#include "hosts/onnxruntime/call.h"

namespace kvx::ort {

// The part of the tensors that one sequence uses.
struct Extent {
  int64_t queries;  // The output's later rows become zero.
  int64_t tokens;
  // Query i stands at token `offset + i`, which may lie before the first token or after the last.
  int64_t offset;
  // Token j has column `first_column + j` of the mask.
  int64_t first_column = 0;
};

struct ScoreRule {
  bool causal = true;
  std::optional<double> scale;
  std::optional<double> softcap;
  // A causal query sees this many tokens, its own included. One beyond the last token sees all.
  std::optional<int64_t> window;
};

struct Operands {
  // These four are row views.
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  // The mask is [batch or 1, heads or 1, queries or 1, columns].
  std::optional<Tensor> mask;
  std::optional<Tensor> sink_logits;
};

// There is an extent for each sequence. A query that sees no token gets zeros.
void attend(const Call& call, const Operands& operands, const ScoreRule& rule,
            std::span<const Extent> extents);

}  // namespace kvx::ort
