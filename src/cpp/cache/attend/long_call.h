// Which calls last long enough to need stopping, and what stopping one owes to its caller's
// tensors.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "backend/device.h"
#include "backend/jobs.h"
#include "kvx/options.h"

namespace kvx::core {

// These estimate work, in multiply-adds or what takes as long.
double attention_work(int64_t queries, int64_t tokens, int query_heads, int kv_heads, int dims);
double store_work(int64_t values);

// Whether a call should prepare to be stopped. A short one must not pay for that.
bool should_be_stoppable(const Device& device, double work);

// A result may share its memory with an input, which a stopped call must leave as it was. This
// keeps a copy of such results, which are on the host, and puts it back unless it is dismissed.
class ResultBackup {
 public:
  ResultBackup(const Tensor& q, const AttendOptions& options);
  ~ResultBackup();
  ResultBackup(const ResultBackup&) = delete;
  ResultBackup& operator=(const ResultBackup&) = delete;

  void dismiss() noexcept { results_and_copies_.clear(); }

 private:
  std::vector<std::pair<Tensor, Tensor>> results_and_copies_;
};

}  // namespace kvx::core
