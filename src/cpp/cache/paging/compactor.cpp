#include "cache/paging/compactor.h"

#include <algorithm>

#include "backend/planes.h"
#include "base/arithmetic.h"

namespace kvx::core {
namespace {

// A layer group's files shrink once their free blocks take this much plus half of the used ones.
// Each byte that is moved has then been paid for by half a byte that was freed.
constexpr int64_t kFreeFileBytes = 1 << 20;
// Planes in memory wait for more, as the copies of each long append come and go.
constexpr int64_t kFreeMemoryBytes = 16 << 20;

// Counts the bytes of [begin, end) that are in no page which lies wholly within that range.
int64_t bytes_outside_whole_pages(int64_t begin, int64_t end, int64_t page_bytes) {
  const int64_t pages = end / page_bytes - ceil_div(begin, page_bytes);
  return end - begin - std::max<int64_t>(pages, 0) * page_bytes;
}

std::vector<SlotMove> moves_to(std::span<const int32_t> targets, int64_t block_size) {
  std::vector<SlotMove> moves;
  for (int64_t block = 0; block < std::ssize(targets); ++block) {
    if (targets[block] == kNoBlock || targets[block] == block) continue;
    if (block > 0 && targets[block - 1] != kNoBlock) {
      moves.back().count += block_size;
    } else {
      moves.push_back(
          {.to = targets[block] * block_size, .from = block * block_size, .count = block_size});
    }
  }
  return moves;
}

}  // namespace

Compactor::Compactor(Storage& storage, ForEachList for_each_list)
    : storage_(storage),
      for_each_list_(std::move(for_each_list)),
      page_bytes_(storage.manager().page_bytes()),
      groups_(storage.layout().layer_groups.size()) {
  if (page_bytes_ == 0) return;
  const Layout& layout = storage.layout();
  for (int layer = 0; layer < std::ssize(layout.layers); ++layer) {
    Group& group = groups_[layout.layers[layer].layer_group];
    const std::array<int64_t, kAllPlanes> rows = row_bytes(layout.layers[layer]);
    for (int plane = 0; plane < kAllPlanes; ++plane) {
      const int64_t bytes = rows[plane] * plane_rows(plane, layout.block_size, layout.block_size);
      if (bytes % page_bytes_ == 0) continue;
      auto size = std::ranges::find(group.plane_sizes, bytes, &PlaneSize::block_bytes);
      if (size == group.plane_sizes.end()) size = group.plane_sizes.insert(size, {bytes, {}});
      size->planes.emplace_back(layer, plane);
      ++group.planes;
    }
  }
}

int64_t Compactor::stranded_bytes(int layer_group) const {
  if (most_stranded_bytes(layer_group) == 0) return 0;
  int64_t total = 0;
  for (const PlaneSize& size : groups_[layer_group].plane_sizes) {
    int64_t in_one_plane = 0;
    const auto add_run = [&](int64_t first, int64_t count) {
      const int64_t begin = first * size.block_bytes;
      const int64_t end = begin + count * size.block_bytes;
      in_one_plane += bytes_outside_whole_pages(begin, end, page_bytes_);
    };
    storage_.blocks(layer_group).for_inner_clean_runs(std::cref(add_run));
    for (const auto& [layer, plane] : size.planes) {
      if (storage_.is_in_memory(layer, plane)) total += in_one_plane;
    }
  }
  return total;
}

int64_t Compactor::most_stranded_bytes(int layer_group) const {
  if (groups_[layer_group].planes == 0) return 0;
  const BlockAllocator& blocks = storage_.blocks(layer_group);
  const int64_t clean_blocks = blocks.known() - blocks.used() - blocks.idle();
  return clean_blocks * storage_.block_bytes_in_memory(layer_group);
}

int64_t Compactor::stranded_bytes() const {
  int64_t bytes = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes += stranded_bytes(layer_group);
  return bytes;
}

int64_t Compactor::most_stranded_bytes() const {
  int64_t bytes = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes += most_stranded_bytes(layer_group);
  return bytes;
}

int64_t Compactor::estimate_stranded_bytes(int64_t most_error) {
  int64_t bytes = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    Group& group = groups_[layer_group];
    const int64_t changes = storage_.blocks(layer_group).clean_changes();
    // A block strands at most a page on either side of it, in each plane.
    const int64_t error = (changes - group.estimated_at) * group.planes * 2 * page_bytes_;
    if (error > most_error / layer_groups() ||
        group.estimated_generation != storage_.generation()) {
      group.estimate = stranded_bytes(layer_group);
      group.estimated_at = changes;
      group.estimated_generation = storage_.generation();
    }
    bytes += group.estimate;
  }
  return bytes;
}

// Counts the free blocks that a compaction would do away with, as far as is known without trying.
int64_t Compactor::closable_holes(int layer_group) noexcept {
  if (storage_.has_lent_planes(layer_group)) return 0;
  const BlockAllocator& blocks = storage_.blocks(layer_group);
  const int64_t holes = blocks.known() - blocks.used();
  int64_t& pinned_holes = groups_[layer_group].pinned_holes;
  pinned_holes = std::min(pinned_holes, holes);
  return holes - pinned_holes;
}

void Compactor::note_unpin() noexcept {
  for (Group& group : groups_) {
    group.pinned_holes = 0;
    group.may_have_long_planes = true;
  }
}

void Compactor::reclaim_stranded(int64_t least_bytes) noexcept {
  if (page_bytes_ == 0) return;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const int64_t holes = closable_holes(layer_group);
    const int64_t entry_bytes = holes * BlockAllocator::kEntryBytes;
    const int64_t hole_bytes = holes * storage_.block_bytes_in_memory(layer_group);
    if (entry_bytes + hole_bytes < least_bytes) continue;
    if (entry_bytes + stranded_bytes(layer_group) < least_bytes) continue;
    compact(layer_group, storage_.blocks(layer_group).capacity());
  }
}

void Compactor::shrink_planes(bool to_fit) noexcept {
  if (!storage_.has_spilled() && !storage_.manager().pays_for_free_blocks()) return;
  const int64_t allowance = storage_.has_spilled() ? kFreeFileBytes : kFreeMemoryBytes;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const int64_t block_bytes = storage_.free_block_bytes(layer_group);
    if (block_bytes == 0 || storage_.has_lent_planes(layer_group)) continue;
    if (std::exchange(groups_[layer_group].may_have_long_planes, false)) {
      storage_.fit_planes(layer_group);
    }
    const BlockAllocator& blocks = storage_.blocks(layer_group);
    if (to_fit) {
      compact(layer_group, 1);
      continue;
    }
    const int64_t wanted = std::max(blocks.used(), storage_.promised_blocks(layer_group));
    const int64_t unwanted = std::min(closable_holes(layer_group), blocks.capacity() - wanted);
    if ((unwanted - wanted / 2) * block_bytes <= allowance) continue;
    // Without some room to spare, the next append would evict prefixes or grow the planes again.
    compact(layer_group, wanted + wanted / 8 + 1);
  }
}

// Returns the new number of each block up to the last used one, and kNoBlock for a free one.
std::vector<int32_t> Compactor::plan_targets(int layer_group) const {
  const BlockAllocator& blocks = storage_.blocks(layer_group);
  std::vector<int32_t> listings(blocks.extent());
  for_each_list_(layer_group, [&](std::span<int32_t> list) {
    for (const int32_t block : list) ++listings[block];
  });
  std::vector<int32_t> targets(listings.size(), kNoBlock);
  int32_t next = 0;
  for (int32_t block = 0; block < std::ssize(targets); ++block) {
    if (blocks.holders(block) == 0) continue;
    // A holder without a list is a view, which has given the block's address away.
    const bool is_pinned = listings[block] < blocks.holders(block);
    targets[block] = is_pinned ? block : next;
    next = targets[block] + 1;
  }
  return targets;
}

void Compactor::compact(int layer_group, int64_t least_capacity) noexcept {
  try {
    storage_.manager().check_ready();
    const BlockAllocator& blocks = storage_.blocks(layer_group);
    const std::vector<int32_t> targets = plan_targets(layer_group);
    const std::vector<SlotMove> moves = moves_to(targets, storage_.layout().block_size);
    const int64_t extent = targets.empty() ? 0 : targets.back() + 1;
    const int64_t capacity = std::min(std::max(least_capacity, extent), blocks.capacity());
    BlockAllocator renumbered = blocks.renumbered(targets, capacity);
    const ListVisitor renumber = [&](std::span<int32_t> list) {
      for (int32_t& block : list) block = targets[block];
    };
    // Nothing fails from here on.
    for_each_list_(layer_group, renumber);
    const int64_t plan_bytes = std::ssize(moves) * sizeof(SlotMove) + 8 * std::ssize(targets);
    storage_.heap().note_freed(plan_bytes + blocks.known() * BlockAllocator::kEntryBytes);
    storage_.rearrange(layer_group, moves, std::move(renumbered));
    groups_[layer_group].pinned_holes = blocks.known() - blocks.used();
  } catch (const std::exception&) {
    // A later call tries again.
  }
}

}  // namespace kvx::core
