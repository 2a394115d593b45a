#include "cuda/spilled.h"

#include <algorithm>
#include <vector>

#include "backend/tensor_rows.h"
#include "base/host_tensor.h"

namespace kvx::cuda {
namespace {

// Points a job's tensors that are on the GPU at host memory, and later copies the results back.
class HostCopies {
 public:
  using RowsList = std::initializer_list<TensorRows*>;

  explicit HostCopies(Work& work) : work_(work) {}

  void add_inputs(RowsList list) { add(list, {.is_read = true, .is_written = false}); }
  void add_outputs(RowsList list) { add(list, {.is_read = false, .is_written = true}); }
  // The job writes only some rows of these outputs, and the others keep their values.
  void add_partial_outputs(RowsList list) { add(list, {.is_read = true, .is_written = true}); }

  void deliver() {
    for (const Copy& copy : copies_) {
      if (copy.is_written) work_.copy(copy.on_gpu, work_.to_gpu(copy.on_host));
    }
  }

 private:
  struct Usage {
    bool is_read;
    bool is_written;
  };
  struct Copy {
    Tensor on_gpu;
    Tensor on_host;
    bool is_written;
  };

  void add(RowsList list, Usage usage) {
    for (TensorRows* rows : list) {
      if (!rows->data || is_host(rows->device)) continue;
      const Tensor on_gpu = as_tensor(*rows);
      const Tensor on_host = usage.is_read ? work_.copy_to_host(on_gpu) : allocate_host(on_gpu);
      copies_.push_back({.on_gpu = on_gpu, .on_host = on_host, .is_written = usage.is_written});
      *rows = as_rows(on_host);
    }
  }

  Work& work_;
  std::vector<Copy> copies_;
};

}  // namespace

void transfer_on_host(Work& work, KVCacheManager& host, TransferJob job, Direction direction) {
  HostCopies copies(work);
  const HostCopies::RowsList tensors = {&job.k, &job.v, &job.k_scales, &job.v_scales};
  if (direction == Direction::kStore) {
    copies.add_inputs(tensors);
    host.store(job);
    return;
  }
  // A gather of several segments puts exact tokens over rows that an earlier gather has filled.
  if (job.segments.size() > 1) {
    copies.add_partial_outputs(tensors);
  } else {
    copies.add_outputs(tensors);
  }
  host.gather(job);
  copies.deliver();
}

void attend_on_host(Work& work, KVCacheManager& host, AttendJob job) {
  HostCopies copies(work);
  copies.add_inputs({&job.q, &job.mask, &job.sink_logits, &job.prior_out, &job.prior_lse});
  copies.add_outputs({&job.out, &job.lse});
  host.prepare(job);
  host.attend(job);
  copies.deliver();
}

void select_on_host(Work& work, KVCacheManager& host, SelectJob job) {
  HostCopies copies(work);
  copies.add_inputs({&job.q});
  host.select(job);
}

void add_importance_on_host(Work& work, KVCacheManager& host, const ImportanceJob& job) {
  AttendJob attention = job.attention;
  TensorRows lse = job.lse;
  HostCopies copies(work);
  copies.add_inputs({&attention.q, &attention.mask, &lse});
  host.add_importance({.attention = attention,
                       .lse = lse,
                       .sequences = job.sequences,
                       .block_size = job.block_size,
                       .importance = job.importance});
}

Tensor point_keys_to(DLDevice memory, Work& work, AttendJob& job) {
  if (is_host(job.keys.memory) == is_host(memory)) return {};
  // The blocks of exact copies hold one token each, so a table has an entry for every token.
  int64_t blocks = 0;
  for (const Segment& segment : job.segments) {
    for (const int64_t block : std::span(segment.blocks, segment.end)) {
      blocks = std::max(blocks, block + 1);
    }
  }
  Tensor keys(job.keys.codes, kUInt8, {blocks * job.keys.block_stride});
  keys.device = job.keys.memory;
  const Tensor copy = is_host(memory) ? work.copy_to_host(keys) : work.copy_here(keys);
  job.keys.codes = copy.bytes();
  return copy;
}

}  // namespace kvx::cuda
