// The geometry of a cache: its options once they are checked and their defaults are filled in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backend/jobs.h"
#include "formats/table.h"
#include "kvx/options.h"

namespace kvx {

// How one layer stores its keys, or its values.
struct RowLayout {
  Format format;
  int heads;
  int dim;
  bool rotated;
  std::vector<float> static_scales;  // one per head, or none
  Cohorts cohorts = {};

  bool is_centred() const { return cohorts.tokens != 0; }
  bool has_scale_plane() const {
    return info(format).scaling == Scaling::kPerToken && static_scales.empty();
  }
  // The format of the exact copies of these rows.
  Format exact_format() const {
    return plain_format(info(format).code_type).value_or(Format::kFloat16);
  }
  // The bytes of a row or, in a centred format, its share of its cohort's record.
  int64_t row_bytes() const {
    return is_centred() ? cohorts.record_bytes() / cohorts.tokens : info(format).row_bytes(dim);
  }
  // The bytes that one slot takes in the plane of codes, and in the plane of scales.
  int64_t code_bytes() const { return heads * row_bytes(); }
  int64_t scale_bytes() const { return has_scale_plane() ? heads * sizeof(float) : 0; }
};

struct LayerLayout {
  RowLayout keys;
  RowLayout values;
  int layer_group = 0;  // an index into Layout::groups
  bool has_exact_copy = false;
  Summaries summaries = {};  // without their planes
  Precision precision = Precision::kExact;
  std::optional<int> shift = {};  // an index into Layout::ropes

  bool is_centred() const { return keys.is_centred() || values.is_centred(); }
  int64_t frame_bytes() const {
    return std::max(keys.cohorts.frame_end(), values.cohorts.frame_end());
  }
  bool has_importance() const { return summaries.count > 0 && !summaries.are_sketches(); }
  // The bytes that one token takes as importance, as an exact copy, and as codes and scales.
  int64_t importance_bytes() const { return has_importance() ? keys.heads * sizeof(float) : 0; }
  int64_t exact_bytes() const {
    if (!has_exact_copy) return 0;
    const int64_t key_bytes = info(keys.exact_format()).row_bytes(keys.dim);
    const int64_t value_bytes = info(values.exact_format()).row_bytes(values.dim);
    return keys.heads * (key_bytes + value_bytes);
  }
  int64_t slot_bytes() const {
    return keys.code_bytes() + keys.scale_bytes() + values.code_bytes() + values.scale_bytes();
  }
  // The bytes of one block in all the layer's planes.
  int64_t block_bytes(int64_t block_size) const {
    return (slot_bytes() + importance_bytes()) * block_size + summaries.block_bytes;
  }
};

// The layers with the same window. They share block numbers, so a sequence has one table for each.
struct LayerGroup {
  int64_t window;  // 0 for none
  std::vector<int> layers;
  int64_t block_bytes;  // of one block in all those layers, with their summaries
};

struct Layout {
  explicit Layout(const CacheOptions& options);
  // Returns the bytes that one sequence uses once it has decoded its way to this length.
  double steady_bytes(int64_t tokens) const;
  bool has_sketches() const { return sparse && sparse->anchor == Anchor::kSketch; }
  // The sinks that a layer's window shows.
  int64_t sinks_of(const LayerLayout& layer) const {
    return layer.shift || ropes.empty() ? sink_tokens : 0;
  }

  std::vector<LayerLayout> layers;
  std::vector<LayerGroup> layer_groups;
  int64_t block_size;
  int64_t cohort_tokens = 0;        // 0 if no layer is centred
  std::vector<uint8_t> zero_frame;  // as large as any layer's frame
  int64_t sink_tokens;
  int64_t sink_blocks = 0;  // the blocks that hold the sinks
  std::vector<Rope> ropes;  // of the shifted layers, each once
  int64_t max_rollback;
  int64_t least_window = 0;  // 0 if no layer has one
  std::string model_id;
  ExactTokens exact;         // zeros if no layer has an exact copy
  int64_t exact_layers = 0;  // how many have one
  std::optional<SparseOptions> sparse;
};

// Throws if a number in the rule is out of range for a cache with so many layers, or is set though
// the anchor has no use for it.
void check_rule(const char* operation, Anchor anchor, const SparseRule& rule, int64_t layers);

}  // namespace kvx
