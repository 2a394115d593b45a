#pragma once

#include "hosts/ggml/graph.h"

namespace kvx::ggml {

// Runs small nodes of every type and option through ggml's kernel and through kvx's. It throws
// std::runtime_error, which names the case, if they differ. `stock` is the back end's own function.
void check_against_stock(const Api& api, const Layout& layout, ComputeGraph stock,
                         Backend* backend);

}  // namespace kvx::ggml
