// One call of an attention operator of ExecuTorch's.
#pragma once

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/span.h>

#include <cstdint>
#include <optional>
#include <stdexcept>

namespace kvx::executorch_host {

namespace aten = ::executorch::aten;
namespace runtime = ::executorch::runtime;

using Arguments = runtime::Span<runtime::EValue*>;

// No kernel could serve the call. The stock one would fail, abort or read out of bounds.
struct BadCall : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The tensors are [batch, tokens, heads, dim]. The kernel's key has fixed their number of axes,
// their types and that they are contiguous.
struct Call {
  const aten::Tensor* query = nullptr;
  const aten::Tensor* key_cache = nullptr;
  const aten::Tensor* value_cache = nullptr;
  // Only sdpa_with_kv_cache has these, which go into the caches at start_pos.
  const aten::Tensor* new_keys = nullptr;
  const aten::Tensor* new_values = nullptr;
  int64_t start_pos = 0;
  // The mask is float32 [queries, tokens], and is added to the scores.
  const aten::Tensor* mask = nullptr;
  bool causal = false;
  std::optional<double> scale;
  const aten::Tensor* out = nullptr;
  // The queries attend to this many first tokens of the caches.
  int64_t tokens = 0;
};

// These check an operator's arguments and give `out` the query's shape, or throw BadCall.
Call read_custom_sdpa(Arguments arguments);
Call read_sdpa_with_kv_cache(Arguments arguments);

}  // namespace kvx::executorch_host
