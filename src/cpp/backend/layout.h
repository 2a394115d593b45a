// A cache's options once they are checked and their defaults are filled in.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/jobs.h"
#include "formats/table.h"
#include "kvx/options.h"

namespace kvx {

struct RowLayout {
  Format format;
  int heads;
  int dim;
  bool rotated;
  std::vector<float> static_scales;  // one per head, or none

  bool has_scale_plane() const {
    return info(format).scaling == Scaling::kPerToken && static_scales.empty();
  }
  Format exact_format() const {
    return plain_format(info(format).code_type).value_or(Format::kFloat16);
  }
  int64_t code_bytes() const { return heads * info(format).row_bytes(dim); }  // per slot
  int64_t scale_bytes() const { return has_scale_plane() ? heads * sizeof(float) : 0; }
};

struct LayerLayout {
  RowLayout keys, values;
  int group = 0;
  bool has_exact_copy = false;
  Summaries summaries = {};  // without their planes

  int64_t importance_bytes() const { return summaries.count ? keys.heads * sizeof(float) : 0; }
  int64_t exact_bytes() const {
    const auto row = [](const RowLayout& pool) {
      return info(pool.exact_format()).row_bytes(pool.dim);
    };
    return has_exact_copy ? keys.heads * (row(keys) + row(values)) : 0;
  }
  // Of a slot's codes and scales.
  int64_t slot_bytes() const {
    return keys.code_bytes() + keys.scale_bytes() + values.code_bytes() + values.scale_bytes();
  }
};

// The layers with the same window. They share block numbers, so a sequence has one table for each.
struct LayerGroup {
  int64_t window;  // 0 for none
  std::vector<int> layers;
  int64_t block_bytes;
};

struct Layout {
  explicit Layout(const CacheOptions& options);
  // What one sequence uses once it has decoded its way to this length.
  double steady_bytes(int64_t tokens) const;

  std::vector<LayerLayout> layers;
  std::vector<LayerGroup> groups;
  int64_t block_size;
  int64_t sink_tokens;
  int64_t sink_blocks = 0;  // those that hold the sinks
  int64_t max_rollback;
  int64_t least_window = 0;  // 0 if no layer has one
  std::string model_id;
  ExactTokens exact;  // zeros if no layer has a copy
  int64_t exact_layers = 0;
  std::optional<SparseOptions> sparse;
};

// Throws for a number that is out of range.
void check_rule(const char* operation, const SparseRule& rule, int64_t layers);

}  // namespace kvx
