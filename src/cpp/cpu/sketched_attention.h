#pragma once

#include <array>
#include <vector>

#include "backend/host_layer.h"
#include "cpu/attention_pass.h"
#include "cpu/token_picker.h"

namespace kvx::cpu {

// Runs a SketchJob:
//
//   1. attention over the first and the last blocks, the *ends*, which are always read;
//   2. the estimates for the other tokens, and the picks among them;
//   3. attention over the picks, into which the ends and the tail are merged.
//
// The usual kernels run the first and the third, so every format and option serves here too.
class SketchedAttention {
 public:
  void run(const SketchJob& job, HostLayer& layer);
  int64_t workspace_bytes() const {
    return pass_.workspace_bytes() + picker_.workspace_bytes() + results_.bytes() + lists_.bytes();
  }

 private:
  // Each query head's float32 output and log-sum-exp over some tokens.
  struct Result {
    float* out;
    float* lse;
  };

  void find_ends(const SketchJob& job);
  void attend_to_ends(const SketchJob& job, HostLayer& layer);
  void run_wave(const SketchJob& job, HostLayer& layer);
  void attend_to_picks(const SketchJob& job, HostLayer& layer);
  void list_picks(const SketchJob& job, bool has_terms);
  void merge_tail(int place, int dim) const;
  bool lower_normalizers(const SketchJob& job, float bar) const;

  const Kernels* kernels_ = &chosen_kernels();
  AttentionPass pass_;
  TokenPicker picker_;

  // These describe the present job.
  int64_t length_ = 0;               // without the left padding
  int64_t end_tokens_ = 0;           // in the ends
  std::array<Range, 2> candidates_;  // the other blocks: that padding, and those between the ends
  Result ends_ = {};
  Result ends_and_tail_ = {};
  TensorRows lse_;  // of the job's results: the caller's, or else in results_
  std::vector<int> wave_;

  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<int32_t> end_entries_, end_blocks_;
  std::vector<TokenPicker::Lists> lists_of_heads_;
  std::vector<Segment> segments_;
  Workspace results_;
  Workspace lists_;
};

}  // namespace kvx::cpu
