#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/layout.h"
#include "cache/paging/heap_ledger.h"

namespace kvx::core {

// The sums of the squares of some queries, for each channel of each KV head.
struct QueryPowers {
  std::vector<double> sums;
  int64_t rows = 0;  // of each KV head
};

// A sequence's frame in each centred layer: see formats/cohorts.h. All its rows there are encoded
// with that frame. It is all zeros, which changes no row, until it is *fixed*. Copies share the
// bytes.
class Frames {
 public:
  explicit Frames(const Layout& layout);
  // From the result of `bytes`, of a cache with that layout.
  Frames(const Layout& layout, std::span<const uint8_t> bytes, HeapLedger& heap);

  // The size of all layers' frames, one after the other.
  static int64_t size(const Layout& layout);
  std::vector<uint8_t> bytes() const;
  bool operator==(const Frames& other) const;

  // It is empty for a layer that is not centred.
  Frame operator[](int layer) const;
  bool is_fixed(int layer) const { return layers_[layer] && !layers_[layer]->frame.empty(); }
  // Whether the frame was fixed before the queries of its last tokens came.
  bool awaits_queries(int layer) const { return is_fixed(layer) && layers_[layer]->awaits_queries; }
  // Those of the queries that a layer has seen, for as long as more may count.
  QueryPowers query_powers(int layer) const;

  void set_query_powers(int layer, QueryPowers powers, HeapLedger& heap);
  void fix(int layer, std::vector<uint8_t> frame, HeapLedger& heap);
  void fix_until_queries(int layer, std::vector<uint8_t> frame, QueryPowers powers,
                         HeapLedger& heap);
  void reset(int layer) noexcept { layers_[layer].reset(); }
  void reset() noexcept;

  int64_t heap_bytes() const { return layers_.capacity() * sizeof(layers_[0]); }

 private:
  struct Layer {
    std::vector<uint8_t> frame;
    QueryPowers powers;
    bool awaits_queries = false;
    HeapCharge charge = {};
  };

  void set(int layer, Layer state, HeapLedger& heap);

  const Layout* layout_;
  std::vector<std::shared_ptr<const Layer>> layers_;  // none if no layer is centred
};

}  // namespace kvx::core
