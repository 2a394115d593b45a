#pragma once

#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/workspace.h"

namespace kvx::cpu {

// Runs the kernels of anchors and importance on the threads. See KVCacheManager.
class SummaryRunner {
 public:
  void summarize(const SummarizeJob& job) const;
  void select(const SelectJob& job);
  void add_importance(const ImportanceJob& job);
  int64_t workspace_bytes() const { return weights_.bytes() + scores_.bytes() + scratch_.bytes(); }

 private:
  void set_weights(const SelectJob& job, int rows);

  const Kernels* kernels_ = &chosen_kernels();
  Workspace weights_, scores_, scratch_;
  std::vector<int32_t> places_;
};

}  // namespace kvx::cpu
