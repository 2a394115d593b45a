// Checks abi.h against the ggml that is running, and finds what moves between its releases.
#pragma once

#include "hosts/ggml/abi.h"

namespace kvx::ggml {

// A *slot* is the place of a function's pointer in one of ggml's private structs, in pointers.
struct Layout {
  int32_t attention_op;
  int32_t custom_op;
  size_t init_backend_slot;   // of a device
  size_t graph_compute_slot;  // of a back end
};

// It changes nothing in the program. It throws std::runtime_error, which names what differs.
Layout probe(const Api& api);

}  // namespace kvx::ggml
