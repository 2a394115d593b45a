#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "cache/exact/exact_copy.h"
#include "cache/paging/paged_tokens.h"
#include "cache/paging/storage.h"

namespace kvx::core {

// The slots of the copies of some tokens, as [layers that keep copies, tokens].
using ExactSlots = std::vector<int32_t>;

// Holds the unquantized copies of all sequences. Each token has a block to itself, which is written
// once, so forks and edits only change lists of slots. Layers of one shape share their planes, so
// the copy of a long prompt takes the same memory layer after layer.
class ExactStore {
 public:
  // The copy of a longer append is dropped as soon as the step has moved on to another layer.
  static constexpr int64_t kLongAppend = 256;

  ExactStore(const Layout& layout, const CacheOptions& options, KVCacheManager& main);

  ExactTokens exact_tokens() const { return layout_.exact; }
  // How many copies a sequence keeps. That is fewer while memory is short.
  ExactTokens kept_tokens() const { return kept_; }
  void set_kept_tokens(ExactTokens kept) noexcept { kept_ = kept; }
  // The layers that keep copies.
  std::span<const int> layers() const { return layers_; }

  // These describe where a layer's copies are. The layer must be one that keeps copies.
  Device& device(int layer) const { return storage(layer).device(); }
  KVCacheManager& manager(int layer) const { return storage(layer).manager(); }
  LayerPlanes planes(int layer) const { return manager(layer).planes(0); }
  const LayerLayout& layout(int layer) const { return storage(layer).layout().layers[0]; }

  // ---- Steps ----

  // Readies one sequence's list for `count` more tokens in a layer.
  void prepare_append(ExactCopies& copies, int layer, int64_t count);
  void make_room(const char* operation, int layer, int64_t tokens);
  // Takes slots for the new tokens. Both of the calls above come first.
  void append(ExactCopies& copies, int layer, int64_t count) noexcept;
  void note_attended(ExactCopies& copies, int layer) noexcept;
  // Keeps only the latest copies that the next query needs, and the first ones.
  void drop_surplus(ExactCopies& copies, int layer) noexcept;
  // Does the same on the guess that the caller is done with the layer, and notes if no query came.
  void drop_surplus_early(ExactCopies& copies, int layer) noexcept;
  // Brings every layer down to kept_tokens(). Returns whether that dropped any copy.
  bool drop_all_but_kept(ExactCopies& copies) noexcept;

  // ---- Edits ----

  void share(const ExactCopies& copies) noexcept;
  // Drops the copies past each layer's length.
  void truncate(ExactCopies& copies, const PagedTokens& tokens) noexcept;
  // Drops the copies of some tokens, and of those that they cut off from either end.
  void forget(ExactCopies& copies, int layer, TokenRange tokens) noexcept;
  // Of the tokens from `base` on, keeps only those at base + indices[i].
  void pack(ExactCopies& copies, int64_t base, std::span<const int64_t> indices) noexcept;

  // ---- Snapshots and prefixes ----

  // Gives a layer with no copies fresh slots for some first and last of its `length` tokens.
  void take_slots(const char* operation, ExactCopies& copies, int layer, ExactTokens counts,
                  int64_t length);
  // Lists the slots of some of the first tokens. The list is empty if any copy is lost.
  ExactSlots list_first(const ExactCopies& copies, TokenRange tokens) const;
  // Starts a sequence of `length` tokens with these lists, in order, as its first tokens' copies.
  ExactCopies from_lists(std::span<const ExactSlots* const> lists, int64_t length) const;
  ExactSlots take_list(const char* operation, int64_t tokens);
  ExactSlots part_of_list(const ExactSlots& list, TokenRange tokens) const;
  void share_list(const ExactSlots& list) noexcept;
  void release_list(const ExactSlots& list) noexcept;

  // ---- Shapes. The layers of one shape share a Storage, and so number their slots together. ----

  using SlotsVisitor = std::function<void(std::span<int32_t>)>;
  int shapes() const { return static_cast<int>(shapes_.size()); }
  Storage& shape_storage(int shape) const { return shapes_[shape]->storage; }
  // These two show the slots of one shape to a Compactor.
  void visit_slots(ExactCopies& copies, int shape, const SlotsVisitor& visit) const;
  void visit_list(ExactSlots& list, int shape, const SlotsVisitor& visit) const;

  // ---- Memory. These do what Storage's do, for the planes of every shape. ----

  void check_process() const;
  void trim() noexcept;
  int64_t used_bytes() const;
  int64_t bytes_in_memory() const;  // the used ones that have not spilled
  // Every sequence's copies must then be passed to `forget_slots`.
  void clear() noexcept;
  void forget_slots(ExactCopies& copies) noexcept;

 private:
  // The planes of one shape, as a cache of one layer.
  struct Shape {
    Shape(const CacheOptions& options, KVCacheManager& main)
        : layout(options), storage(layout, options, &main) {}
    Layout layout;
    Storage storage;
  };

  Storage& storage(int layer) const { return shapes_[shape_of_layer_[layer]]->storage; }
  BlockAllocator& slots_of(int layer) const { return storage(layer).blocks(0); }
  template <class List, class Body>
  void for_each_layer(List& list, const Body& body) const;
  void add_slots(ExactCopy& copy, int layer, int64_t count) noexcept;
  void erase_slots(ExactCopy& copy, int layer, int64_t first_entry, int64_t count) noexcept;
  void shorten(ExactCopies& copies, int layer) noexcept;
  void pack_layer(ExactCopy& copy, int layer, int64_t base,
                  std::span<const int64_t> indices) noexcept;

  const Layout& layout_;
  ExactTokens kept_;
  std::vector<int> layers_;
  std::vector<std::unique_ptr<Shape>> shapes_;
  std::vector<int> shape_of_layer_;
};

}  // namespace kvx::core
