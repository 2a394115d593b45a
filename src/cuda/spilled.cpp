#include "cuda/spilled.h"

#include <algorithm>
#include <vector>

#include "backend/checks.h"
#include "base/host_tensor.h"

namespace kvx::cuda {
namespace {

class HostCopies {
 public:
  explicit HostCopies(Work& work) : work_(work) {}

  void read(std::initializer_list<TensorRows*> inputs) {
    for (TensorRows* rows : inputs) add(*rows, true, false);
  }
  // A job that writes only some of the rows needs the others.
  void write(std::initializer_list<TensorRows*> outputs, bool keeps_others) {
    for (TensorRows* rows : outputs) add(*rows, keeps_others, true);
  }
  void deliver() {
    for (const auto& [own, copy, is_written] : all_) {
      if (is_written) work_.copy(own, work_.here(copy));
    }
  }

 private:
  struct Copy {
    Tensor own, copy;
    bool is_written;
  };

  void add(TensorRows& rows, bool is_read, bool is_written) {
    if (!rows.data || is_host(rows.device)) return;
    const Tensor own = as_tensor(rows);
    all_.push_back({own, is_read ? work_.copy_to_host(own) : allocate_host(own), is_written});
    rows = as_rows(all_.back().copy);
  }

  Work& work_;
  std::vector<Copy> all_;
};

}  // namespace

void transfer_on_host(Work& work, KVCacheManager& host, TransferJob job, bool stores) {
  HostCopies copies(work);
  const auto rows = {&job.k, &job.v, &job.k_scales, &job.v_scales};
  // Exact tokens are gathered over others.
  stores ? copies.read(rows) : copies.write(rows, job.segments.size() > 1);
  stores ? host.store(job) : host.gather(job);
  copies.deliver();
}

void attend_on_host(Work& work, KVCacheManager& host, AttendJob job) {
  HostCopies copies(work);
  copies.read({&job.q, &job.mask, &job.sink_logits, &job.prior_out, &job.prior_lse});
  copies.write({&job.out, &job.lse}, false);
  host.prepare(job);
  host.attend(job);
  copies.deliver();
}

void select_on_host(Work& work, KVCacheManager& host, SelectJob job) {
  HostCopies copies(work);
  copies.read({&job.q});
  host.select(job);
}

void weigh_on_host(Work& work, KVCacheManager& host, const ImportanceJob& job) {
  AttendJob attention = job.attention;
  ImportanceJob own{attention, job.lse, job.sequences, job.block_size, job.importance};
  HostCopies copies(work);
  copies.read({&attention.q, &attention.mask, &own.lse});
  host.add_importance(own);
}

Tensor bring_keys(Work& work, AttendJob& job, DLDevice memory) {
  if (is_host(job.keys.memory) == is_host(memory)) return {};
  int64_t slots = 0;  // each is a block
  for (const Segment& segment : job.segments) {
    for (const int64_t slot : std::span(segment.blocks, segment.end))
      slots = std::max(slots, slot + 1);
  }
  Tensor keys(job.keys.codes, kUInt8, {slots * job.keys.block_stride});
  keys.device = job.keys.memory;
  keys = !is_host(memory) ? work.copy_here(keys) : work.copy_to_host(keys);
  job.keys.codes = keys.bytes();
  return keys;
}

}  // namespace kvx::cuda
