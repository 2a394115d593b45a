// Reading a range of one layer's tokens into tensors on the cache's device.
#pragma once

#include "cache/contents.h"
#include "cache/exact/exact_store.h"
#include "kvx/cache.h"

namespace kvx::core {

// What some tensors hold.
enum class Holding { kValues, kCodes };

TransferJob transfer_job(const LayerPlanes& planes, const Codes& rows, Holding holding,
                         std::span<const Segment> segments);

// The tokens must be held. The results are delivered when a call returns.
class RowReader {
 public:
  RowReader(Storage& storage, ExactStore& exact, const Contents& contents, int layer)
      : storage_(storage), exact_(exact), contents_(contents), layer_(layer) {}

  // Returns fresh memory for the values of so many tokens.
  Codes allocate(int64_t tokens, DType dtype) const;
  void gather(TokenRange range, const Codes& rows, Holding holding) const;
  void gather_values(TokenRange range, const Tensor& values) const;
  // Overwrites the rows of those tokens that have an exact copy, if the layer keeps any.
  void gather_exact_copies(TokenRange range, const Codes& rows) const;

 private:
  const LayerLayout& layout() const { return storage_.layout().layers[layer_]; }

  Storage& storage_;
  ExactStore& exact_;
  const Contents& contents_;
  const int layer_;
};

}  // namespace kvx::core
