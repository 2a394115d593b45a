#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "hosts/ggml/abi.h"
#include "hosts/ggml/probes.h"

namespace kvx::ggml {

using ComputeGraph = Status (*)(Backend*, Graph*);

// What became of a graph, and of its attention nodes.
struct Outcome {
  Status status = Status::kSuccess;
  int64_t served = 0;
  int64_t declined = 0;
  std::string why_declined;  // of the first such node
  std::exception_ptr error;  // if a node that kvx served failed
};

// Runs a graph through `stock`, with kvx's kernels in the attention nodes that it serves. Those are
// custom nodes meanwhile, so the graph is not split and ggml's threads never leave it. It throws
// only what `stock` throws.
Outcome compute_with_kvx(const Api& api, const Layout& layout, ComputeGraph stock, Backend* backend,
                         Graph* graph);

}  // namespace kvx::ggml
