// How a Storage hands its planes to a caller, and takes back tensors that point into them.
#include <algorithm>
#include <memory>
#include <utility>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "cache/paging/storage.h"

namespace kvx::core {
namespace {

// Makes the tensor keep `loan` alive, beside its memory.
void attach_loan(Tensor& tensor, const std::shared_ptr<const void>& loan) {
  if (!tensor.owner) return;
  using Owners = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;
  const auto both = std::make_shared<Owners>(tensor.owner, loan);
  tensor.owner = std::shared_ptr<const void>(both, tensor.owner.get());
}

}  // namespace

// An exported plane can only grow by a copy, which would double its memory while the export lives.
void Storage::reserve_addresses(int layer) const {
  const int layer_group = layout_.layers[layer].layer_group;
  const int64_t block_size = layout_.block_size;
  // The group's layers that are in memory share the limit, and so they share the addresses.
  const int64_t bytes = block_bytes_in_memory(layer_group);
  if (bytes == 0) return;
  const int64_t blocks = std::min(hard_limit_ / bytes, kMaxBlocks);
  manager_->reserve_addresses(layer, blocks * block_size,
                              blocks_[layer_group].known() * block_size);
}

Buffers Storage::buffers(int layer) const {
  manager_->synchronize();
  if (memory_limit_) reserve_addresses(layer);
  const int64_t blocks = blocks_[layout_.layers[layer].layer_group].capacity();
  return manager_->buffers(layer, blocks * layout_.block_size);
}

Buffers Storage::lend_planes(int layer) {
  std::weak_ptr<const void>& known_loan = loans_[layout_.layers[layer].layer_group];
  std::shared_ptr<const void> loan = known_loan.lock();
  if (!loan) loan = std::make_shared<char>();
  known_loan = loan;
  Buffers lent = buffers(layer);
  for (Planes* planes : {&lent.keys, &lent.values}) {
    attach_loan(planes->codes, loan);
    if (planes->scales) attach_loan(*planes->scales, loan);
  }
  return lent;
}

std::optional<Tensor> Storage::copy_if_in_planes(int layer, const Tensor& tensor) const {
  std::optional<Tensor> view;
  if (has_buffer_handles(tensor.device)) {
    view = host_view(tensor);
    if (!view) return std::nullopt;  // such a device's planes can all be viewed
  }
  const Tensor& memory = view ? *view : tensor;
  const int64_t blocks = blocks_[layout_.layers[layer].layer_group].capacity();
  const LayerPlanes planes = manager_->planes(layer);
  for (const StoredRows* stored : {&planes.keys, &planes.values}) {
    if (may_overlap(memory, stored->codes, blocks * stored->block_stride) ||
        may_overlap(memory, stored->scales, blocks * stored->scale_block_stride * sizeof(float))) {
      manager_->synchronize();
      return copy_to(memory, memory.device);
    }
  }
  return std::nullopt;
}

}  // namespace kvx::core
