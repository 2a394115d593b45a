#pragma once

#include <cstdint>
#include <forward_list>
#include <optional>
#include <span>
#include <vector>

#include "backend/checks.h"
#include "backend/jobs.h"
#include "kvx/cache.h"

namespace kvx::core {

// The shapes and dtypes of the results for these queries, on their device.
Attention result_shapes(const Tensor& q, int value_dim);

// Checks the options of an attention call, and turns them into a job. This is the one way from
// AttendOptions to the kernels: sequences, batches, plans and ops::paged_attention all take it.
class AttendCall {
 public:
  // `q` is checked already. The segments need their `count`, `end` and gap.
  AttendCall(const Checks& checks, const Tensor& q, const AttendOptions& options,
             std::span<Segment> segments, int key_dim, bool is_batch);

  // The caller adds the keys and the values.
  AttendJob& job() { return job_; }

  // Sets the window, which may be 0, and the positions that it counts by. Those are kept in
  // `positions`, each as index_of(its segment, the position that the caller gave).
  template <class IndexOf>
  void set_window(int64_t window, int64_t sink_tokens, std::vector<int64_t>& positions,
                  const IndexOf& index_of) {
    job_.rule.window = static_cast<int32_t>(window);
    job_.rule.sink_tokens = window ? static_cast<int32_t>(sink_tokens) : 0;
    if (options_.positions) {
      read_positions(positions);
      auto position = positions.begin();
      for (const Segment& segment : segments_) {
        for (size_t i = 0; i < segment.positions.size(); ++i, ++position) {
          *position = index_of(segment, checked_position(*position));
        }
      }
    }
    if (window) check_window();
  }
  // The same, for sequences whose positions are their tokens' indices.
  void set_window(int64_t window, int64_t sink_tokens, std::vector<int64_t>& positions) {
    set_window(window, sink_tokens, positions, [](const Segment&, int64_t given) { return given; });
  }

  // Checks the result tensors that the caller gave, and allocates the others.
  void set_results(int value_dim);
  // Has the job compute the log-sum-exp, even if the caller does not want it.
  void require_lse();
  const Tensor& out() const { return results_.out; }
  Attention take_results() { return std::move(results_); }

 private:
  void set_rule(int key_dim);
  void set_alibi(double greatest_bias);
  void set_inputs();
  void set_mask(const Tensor& mask);
  void set_sink_logits(const Tensor& logits);
  void read_positions(std::vector<int64_t>& positions);
  int64_t checked_position(int64_t position) const;
  void check_window() const;
  Tensor checked_out(const Tensor& wanted) const;
  Tensor checked_lse(const Tensor& wanted) const;
  void copy_inputs_within(const Tensor& result);

  const Checks& checks_;
  const char* const operation_;
  const Tensor* q_;  // this and the options' tensors may come to point into `temporaries_`
  AttendOptions options_;
  const std::span<Segment> segments_;
  const bool is_batch_;
  int64_t longest_ = 0;  // of the sequences
  AttendJob job_;
  Attention results_;
  std::forward_list<Tensor> temporaries_;
};

}  // namespace kvx::core
