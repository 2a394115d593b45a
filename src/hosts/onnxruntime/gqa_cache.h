// Carries the keys and values of GroupQueryAttention from its past to its present.
#pragma once

#include <optional>
#include <vector>

#include "hosts/onnxruntime/gqa_step.h"

namespace kvx::ort::gqa {

class CacheUpdate {
 public:
  // Brings the old and the new tokens together, ready for attention.
  CacheUpdate(const Call& call, const Settings& settings, const Step& step);

  // Row 0 of a sequence's keys and values holds its first_token().
  const Tensor& keys() const { return keys_.joined; }
  const Tensor& values() const { return values_.joined; }
  int64_t first_token(int64_t sequence) const { return layouts_[sequence].joined; }

  // Completes the present, once attention no longer needs the tokens that it evicts.
  void finish() const;

 private:
  // The keys, or the values, as row views.
  struct Plane {
    std::optional<Tensor> past;
    Tensor added;
    std::optional<Tensor> present;
    // What attention reads: the present if possible, and otherwise the past or a temporary buffer.
    Tensor joined;
  };

  // Which of a sequence's tokens is in row 0 of each buffer.
  struct Layout {
    int64_t past;
    int64_t joined;
    int64_t present;
  };

  void plan_layouts();
  Plane make_plane(const char* past_name, const std::optional<Tensor>& past, const Tensor& added,
                   Output output) const;
  void join(const Plane& plane, int64_t sequence, const Rotary* rotary) const;
  void complete_present(const Plane& plane, int64_t sequence) const;

  const Call& call_;
  const Settings& settings_;
  const Step& step_;
  std::vector<Layout> layouts_;
  // Whether some query sees a token for which the present has no room.
  bool outgrows_present_ = false;
  Plane keys_;
  Plane values_;
};

}  // namespace kvx::ort::gqa
