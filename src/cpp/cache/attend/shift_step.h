// A shifted layer's attention. Its sinks keep the keys that they were stored with. A query is
// turned back to where it would stand if the window came right after them, and attends to them by
// itself. That result is merged with the one over the window.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/device.h"
#include "cache/float_scratch.h"
#include "cache/sequence_state.h"

namespace kvx::core {

class ShiftStep {
 public:
  ShiftStep(const Layout& layout, Device& device) : layout_(layout), device_(device) {}

  // Works out how far each of the job's queries goes back, and returns whether any does.
  bool begin(Sequences members, const LayerLayout& layer, const AttendJob& job);

  // After a `begin` that returned true, this does the job with two calls of attend(part).
  template <class Attend>
  void run(KVCacheManager& manager, const AttendJob& job, const Attend& attend) {
    Parts parts = split(job);
    // A GPU may store the new tokens in the first attention, so no other kernel comes before it.
    attend(parts.window);
    manager.turn(parts.turn);
    attend(parts.sinks);
    merge(manager, job, parts);
  }
  // Drops the scratch memory if it is too large to keep for the next step.
  void finish() noexcept { scratch_.release_if_large(); }
  void release_memory() noexcept;

 private:
  struct Parts {
    AttendJob window;
    TurnJob turn;
    AttendJob sinks;
    TensorRows spare_lse;
  };

  void make_turns();
  Parts split(const AttendJob& job);
  static void merge(KVCacheManager& manager, const AttendJob& job, const Parts& parts);

  const Layout& layout_;
  Device& device_;
  const Rope* rope_ = nullptr;
  std::vector<int64_t> distances_;  // for each token of the queries
  // Layers mostly need the same turns, so `turns_` is kept with the RoPE and distances it is for.
  const Rope* turned_rope_ = nullptr;
  std::vector<int64_t> turned_distances_;
  std::vector<float> turns_;
  FloatScratch scratch_;
};

}  // namespace kvx::core
