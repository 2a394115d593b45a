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

// Turns the arguments of an attention call into a checked job, whoever owns the pools.
class AttendCall {
 public:
  // `q` is checked already. The segments need their `count`, `end` and gap.
  AttendCall(const Checks& checks, const Tensor& q, const AttendOptions& options,
             std::span<Segment> segments, int key_dim, bool batched);

  // `positions` is where this call keeps them. index_of(segment, position) translates one.
  template <class IndexOf>
  void set_window(int64_t window, int64_t sink_tokens, std::vector<int64_t>& positions,
                  const IndexOf& index_of) {
    job.rule.window = static_cast<int32_t>(window);
    job.rule.sink_tokens = window ? static_cast<int32_t>(sink_tokens) : 0;
    if (options_.positions) {
      place_tokens(positions);
      for (Segment& segment : segments_) {
        int64_t* const own = positions.data() + (segment.positions.data() - positions.data());
        for (int64_t& position : std::span(own, segment.positions.size())) {
          position = index_of(segment, checked_position(position));
        }
      }
    }
    if (window) check_window();
  }

  // Gets the result tensors from allocate(like), where the caller gave none.
  template <class Allocate>
  void set_results(int value_dim, const Allocate& allocate) {
    const Attention wanted = result_shapes(q_, value_dim);
    result_.out = options_.out ? checked_out(wanted.out) : allocate(wanted.out);
    if (options_.lse) {
      result_.lse = checked_lse(*wanted.lse);
      detach_inputs_from(*options_.lse);
    } else if (options_.return_lse) {
      result_.lse = allocate(*wanted.lse);
    }
    if (options_.out) detach_inputs_from(*options_.out);
    job.out = as_rows(result_.out);
    if (result_.lse) job.lse = as_head_numbers(*result_.lse);
  }

  const Tensor& out() const { return result_.out; }
  // Once the job has run.
  Attention finish() { return std::move(result_); }

  static Attention result_shapes(const Tensor& q, int value_dim);

  AttendJob job;

 private:
  void add_numbers(int key_dim);
  void add_sink_logits(const Tensor& logits);
  void add_mask(const Tensor& mask);
  void place_tokens(std::vector<int64_t>& positions);
  int64_t checked_position(int64_t position) const;
  void check_window() const;
  Tensor checked_out(const Tensor& wanted) const;
  Tensor checked_lse(const Tensor& wanted) const;
  void detach_inputs_from(const Tensor& out);

  const Checks& checks_;
  const char* const operation_;
  const Tensor& q_;
  const AttendOptions& options_;
  const std::span<Segment> segments_;
  const bool batched_;
  int64_t longest_ = 0;
  Attention result_;
  std::forward_list<Tensor> copies_;
};

}  // namespace kvx::core
