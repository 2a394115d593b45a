// Rotary position embedding, from a model's tables of cosines and sines.
#pragma once

#include <span>

#include "hosts/onnxruntime/call.h"

namespace kvx::ort {

class Rotary {
 public:
  // The tables are [positions, pairs]. A head's channels after its first 2 * pairs do not turn.
  Rotary(const Tensor& cos, const Tensor& sin, bool interleaved, int64_t head_size);

  // Throws unless the tables have this position. `source` names the input that gave it.
  void check_position(int64_t position, const char* source) const;

  // Writes the rotated rows of one sequence to `to`, which is float32 or has the tables' type.
  // There is a checked position for each token.
  void apply(const Call& call, const Tensor& to, const Tensor& from,
             std::span<const int64_t> positions) const;

 private:
  void apply_to_token(const Tensor& to, const Tensor& from, int64_t token, int64_t position) const;

  Tensor cos_;
  Tensor sin_;
  bool interleaved_;
};

}  // namespace kvx::ort
