// Which tensors a snapshot has, and where their bytes are in memory.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "cache/state.h"
#include "persist/identity.h"
#include "persist/streaming.h"

namespace kvx::persist {

// A group's tokens in a snapshot: [0, sinks) and [first, length). No block size changes them.
struct Kept {
  Kept(const Layout& layout, int group, int64_t length, int64_t reach);
  int64_t count() const { return sinks + length - first; }

  int64_t sinks = 0, first = 0, length;
};

// What the tensors' shapes follow from, beside the cache's layout.
struct Extent {
  int64_t length, reach;
  bool has_importance;
  std::vector<ExactTokens> exact;  // for each layer, if any has a copy
};

class Tensors {
 public:
  void add_integers(const char* name, std::vector<int64_t> shape, const void* data);
  // Without `contents`, they have no places.
  void add_planes(core::CacheState& cache, const Extent& extent, const core::Contents* contents);

  // In file order: wider elements first, so that every tensor is aligned.
  std::pair<std::vector<Entry>, std::vector<Place>> lay_out() const;

 private:
  void add(const std::string& prefix, PlaneSlots plane, int64_t tokens,
           std::span<const SlotRun> runs);
  void add_exact(core::CacheState& cache, int layer, ExactTokens counts,
                 const core::ExactCopy* copy);

  std::vector<std::pair<Entry, Place>> all_;
  std::deque<std::vector<SlotRun>> runs_;
};

}  // namespace kvx::persist
