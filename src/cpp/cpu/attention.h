#pragma once

#include <vector>

#include "cpu/attention_pass.h"

namespace kvx::cpu {

// Runs attention jobs. Sequences whose tables start alike read that prefix once, in a first pass
// that takes all their queries as one segment. A second pass merges in the rest of each.
class AttentionRunner {
 public:
  // Gets the memory, so that `run` on the same job cannot fail.
  void prepare(const Kernels& kernels, const AttendJob& job) { whole_.prepare(kernels, job); }
  void run(const Kernels& kernels, const AttendJob& job) noexcept;
  int64_t workspace_bytes() const {
    return whole_.workspace_bytes() + first_.workspace_bytes() + second_.workspace_bytes() +
           results_.bytes();
  }

 private:
  // Splits the segments into prefixes and rests. Returns false if nothing is worth sharing.
  bool find_prefixes(const AttendJob& job);
  void add_prefix(const AttendJob& job, std::span<const Segment* const> members, int64_t blocks);
  void make_jobs(const AttendJob& job, AttendJob& first, AttendJob& second);

  AttentionPass whole_, first_, second_;
  std::vector<const Segment*> order_;
  std::vector<Segment> prefixes_, rests_;
  std::vector<QueryPlace> places_;
  Workspace results_;  // of the first pass
};

}  // namespace kvx::cpu
