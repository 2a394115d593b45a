#pragma once

#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/tile_visibility.h"
#include "cpu/workspace.h"

namespace kvx::cpu {

// Estimates the weights of some KV heads' tokens from their sketches, and picks among them, on the
// threads. Those heads are a *wave*, and a head's *place* is its index there.
class TokenPicker {
 public:
  // How many heads a wave should have at most, so that their estimates stay in the CPU's caches.
  static int64_t most_heads(const SketchJob& job);

  // Estimates the tokens of the `candidates`, which are entries of the block table. `known_lse` has
  // each query head's log-sum-exp over the other tokens. The job must outlive the calls below.
  void estimate(const SketchJob& job, std::span<const int> heads, std::span<const Range> candidates,
                const float* known_lse);
  // Picks the tokens whose share of some row's softmax is over `bar`. A head that then has too few
  // gets a lower bar.
  void pick(float bar);

  // A caller may lower a head's normalizers, and pick again.
  const Estimates& estimates(int place) const { return estimates_[place]; }
  float bar(int place) const { return bars_[place]; }
  int64_t count_picks(int place) const;
  // Whether the rule adds anything to the score of any of a head's picks.
  bool has_terms(int place) const;
  // Sums up a row's tail, and returns its total weight. Both are relative to the row's normalizer.
  float read_tail(int place, int row, float* weighted_values) const;
  // Writes the slots of each head's picks in the order of the tokens, and their indices if there is
  // room for those. It leaves out a head without room for the slots.
  struct Lists {
    int32_t* slots;
    int32_t* indices;
  };
  void list_picks(std::span<const Lists> lists) const;

  int64_t workspace_bytes() const { return memory_.bytes() + scratch_.bytes(); }

 private:
  // One head's tiles in one task.
  struct Part {
    int place;
    Range tiles;
    float* results = nullptr;  // its rows' log-sum-exp, and later their tails
    int64_t picks = 0;
    bool has_terms = false;
  };
  struct RatedTile {
    float log_rating;  // of its best token
    int32_t tile;
  };

  std::span<const Part> parts_of(int place) const;
  SketchTask task_of(const Part& part) const {
    return {*job_, estimates_[part.place], part.tiles.begin, part.tiles.end};
  }
  void make_parts(int heads, std::span<const Range> candidates);
  void take_memory(std::span<const int> heads);
  void set_normalizers(int place, const float* known_lse) const;
  float lowered_bar(int place, float bar);
  void list_part(const Part& part, Lists lists) const;

  const Kernels* kernels_ = &chosen_kernels();
  const SketchJob* job_ = nullptr;
  int threads_ = 1;
  std::vector<Estimates> estimates_;
  std::vector<Part> parts_;  // head by head
  std::vector<float> bars_;
  std::vector<RatedTile> rated_tiles_;
  std::vector<float> best_ratings_;
  Workspace memory_;
  Workspace scratch_;
};

}  // namespace kvx::cpu
