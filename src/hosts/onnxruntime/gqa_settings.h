// The attributes of a GroupQueryAttention node, and the places of its arguments.
#pragma once

#include "hosts/onnxruntime/attend.h"
#include "hosts/onnxruntime/node.h"

namespace kvx::ort::gqa {

enum Input {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kSeqlensK,
  kTotalLength,
  kCosCache,
  kSinCache,
  kPositionIds,
  kBias,
  kHeadSink,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQuerySeqlens,
  kInputCount,
};
enum Output { kOutput, kPresentKey, kPresentValue, kScores, kOutputCount };

struct Settings {
  // Throws a Refusal for a node that cannot be served exactly.
  explicit Settings(const Node& node);

  int64_t query_heads;
  int64_t kv_heads;
  ScoreRule rule;
  bool rotates;
  bool interleaved;
  // Whether each head has a sink logit of 0, unless head_sink gives others.
  bool smooth_softmax;
  // Whether past and present hold only the latest tokens.
  bool evicts;
  bool has_present;
};

}  // namespace kvx::ort::gqa
