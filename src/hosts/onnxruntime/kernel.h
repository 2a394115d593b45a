// The kernels that take the place of ONNX Runtime's own.
#pragma once

#include <memory>

#include "hosts/onnxruntime/call.h"
#include "hosts/onnxruntime/node.h"

namespace kvx::ort {

// A kernel serves one node. Several threads may run it at once, so it keeps nothing between calls.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void compute(const Call& call) const = 0;
};

// Each throws a Refusal for a node that it cannot serve exactly.
std::unique_ptr<Kernel> make_attention(const Node& node);
std::unique_ptr<Kernel> make_group_query_attention(const Node& node);

}  // namespace kvx::ort
