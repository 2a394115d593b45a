#include "cache/memory_keeper.h"

#include <algorithm>

#include "base/heap.h"
#include "base/warning.h"
#include "cache/paging/allowances.h"

namespace kvx::core {
namespace {

// Even one gap between blocks strands part of a page in each plane. Stranded memory up to this size
// is taken as rounding: `stats` leaves it out, and `release_memory` moves no blocks for it.
constexpr int64_t kRoundingBytes = 256 << 10;
// Less than this is not worth a call of the system, or getting it again in the next step.
constexpr int64_t kLeastReturnedBytes = 1 << 20;

}  // namespace

MemoryKeeper::MemoryKeeper(Storage& storage, ExactStore& exact, ExactTrimmer& trimmer,
                           PrefixIndex& prefixes, StepMemory& step_memory,
                           const std::list<Contents*>& sequences)
    : storage_(storage),
      exact_(exact),
      trimmer_(trimmer),
      prefixes_(prefixes),
      step_memory_(step_memory),
      limit_(storage.memory_limit()) {
  using Visitor = Compactor::ListVisitor;
  compactors_.emplace_back(storage, [&](int layer_group, const Visitor& visit) {
    for (Contents* contents : sequences) visit(contents->tokens.blocks_to_renumber(layer_group));
    prefixes.visit_blocks(layer_group, visit);
  });
  for (int shape = 0; shape < exact.shapes(); ++shape) {
    compactors_.emplace_back(exact.shape_storage(shape), [&, shape](int, const Visitor& visit) {
      for (Contents* contents : sequences) exact.visit_slots(contents->exact, shape, visit);
      prefixes.visit_exact_slots(shape, visit);
    });
  }
}

void MemoryKeeper::settle() noexcept {
  // A forked child must leave its parent's files alone.
  const auto is_inherited = [](const Compactor& own) { return own.storage().is_inherited(); };
  if (std::ranges::any_of(compactors_, is_inherited)) return;
  has_unsettled_release_ = false;
  if (limit_) {
    trimmer_.restore_if_sequences_shrank();
    if (needs_too_much()) lower_need();
    storage_.settle_bookkeeping(exact_list_bytes());
    lower_waste();
  }
  for (Compactor& compactor : compactors_) compactor.shrink_planes(false);
}

void MemoryKeeper::note_unpin() noexcept {
  compactors_[0].note_unpin();
  note_release();
}

void MemoryKeeper::settle_releases() noexcept {
  if (has_unsettled_release_) settle();
}

int64_t MemoryKeeper::release(bool spill) {
  step_memory_.release_memory();
  int64_t fall = 0;
  for (Compactor& compactor : compactors_) {
    Storage& storage = compactor.storage();
    fall += storage.stats().resident_bytes + stranded_bytes(compactor);
    storage.release_unused();
    compactor.reclaim_stranded(kRoundingBytes + storage.memory_use().used / 64);
    if (spill) storage.spill_all("release_memory");
    compactor.shrink_planes(true);
    fall -= storage.stats().resident_bytes + stranded_bytes(compactor);
  }
  return_heap();
  return fall;
}

int64_t MemoryKeeper::stranded_bytes(const Compactor& compactor) {
  const int64_t bytes = compactor.stranded_bytes();
  return bytes > kRoundingBytes ? bytes : 0;
}

MemoryUse MemoryKeeper::total_use() const {
  MemoryUse total;
  for (const Compactor& compactor : compactors_) total += compactor.storage().memory_use();
  return total;
}

int64_t MemoryKeeper::exact_list_bytes() const {
  int64_t entries = 0;
  for (int shape = 0; shape < exact_.shapes(); ++shape)
    entries += exact_.shape_storage(shape).blocks(0).table_entries();
  return entries * sizeof(int32_t);
}

// ---- Memory that holds something ----

bool MemoryKeeper::needs_too_much() const {
  return total_use().needed() - *limit_ > overhead_allowance(*limit_);
}

// Gives up what is missed least, until the rest fits.
void MemoryKeeper::lower_need() noexcept {
  while (needs_too_much() && prefixes_.evict()) continue;
  if (needs_too_much() && total_use().workspace > kLeastReturnedBytes) release_workspace();
  // Many salts can publish the same blocks, and eviction spares those while a sequence uses them.
  while (needs_too_much() && prefixes_.heap_bytes() > overhead_allowance(*limit_) / 2) {
    if (!prefixes_.forget_oldest()) break;
  }
  while (needs_too_much() && spill_more()) continue;
  // Copies that have spilled take only their bookkeeping, which is no reason to lose them.
  if (exact_.bytes_in_memory() > 0) {
    while (needs_too_much() && trimmer_.drop_some()) prefixes_.drop_unkept_copies();
  }
  if (needs_too_much()) warn_of_bookkeeping();
}

// Only blocks are ever refused, so that a program whose blocks fit its limit keeps running.
void MemoryKeeper::warn_of_bookkeeping() noexcept {
  if (has_warned_) return;
  has_warned_ = true;
  warn(
      "kvx needs more than memory_limit for the bookkeeping of its sequences and blocks, so the "
      "process may grow past the limit. Free sequences, or raise block_size or memory_limit.");
}

// Spills one more layer, or one more shape of copies. Returns false if none can be.
bool MemoryKeeper::spill_more() noexcept {
  // Spilled copies slow down every layer, so a few layers go in their place.
  if (exact_.bytes_in_memory() <= *limit_ / 4 && storage_.try_to_spill()) return true;
  for (int shape = 0; shape < exact_.shapes(); ++shape) {
    if (exact_.shape_storage(shape).try_to_spill()) return true;
  }
  return storage_.try_to_spill();
}

void MemoryKeeper::release_workspace() noexcept {
  for (Compactor& compactor : compactors_) compactor.storage().manager().release_workspace();
}

// ---- Memory that holds nothing ----

void MemoryKeeper::lower_waste() noexcept {
  const int64_t allowance = waste_allowance(*limit_);
  const MemoryUse use = total_use();
  const int64_t heap_bytes = unreturned_heap_bytes(use);
  // Where the need could not be lowered enough, waste still gets its allowance.
  const int64_t excess = std::min(use.needed() - *limit_ - overhead_allowance(*limit_), int64_t{0});
  const int64_t surplus = excess + use.idle + use.free_entries + heap_bytes - allowance;

  int64_t stranded = 0;
  for (const Compactor& compactor : compactors_) stranded += compactor.most_stranded_bytes();
  if (surplus + stranded <= 0) return;
  stranded = 0;
  const int64_t most_error = estimate_allowance(*limit_) / std::ssize(compactors_);
  for (Compactor& compactor : compactors_)
    stranded += compactor.estimate_stranded_bytes(most_error);
  if (surplus + stranded <= 0) return;

  // What stays is under half of the allowance, so that the next call need not do this again.
  const int64_t groups = std::ssize(storage_.layout().layer_groups) + exact_.shapes();
  for (Compactor& compactor : compactors_) {
    compactor.storage().discard_idle();
    compactor.reclaim_stranded(allowance / 2 / groups);
  }
  if (unreturned_heap_bytes(total_use()) > kLeastReturnedBytes) return_heap();
}

// Estimates what the cache has freed and the system's allocator has kept. Lists that grow leave
// their old memory behind, so growth counts as shrinking does.
int64_t MemoryKeeper::unreturned_heap_bytes(const MemoryUse& use) noexcept {
  least_heap_bytes_ = std::min(least_heap_bytes_, use.on_heap());
  most_heap_bytes_ = std::max(most_heap_bytes_, use.on_heap());
  return most_heap_bytes_ - least_heap_bytes_ + use.freed_heap;
}

void MemoryKeeper::return_heap() noexcept {
  return_free_heap();
  for (Compactor& compactor : compactors_) compactor.storage().heap().note_returned();
  least_heap_bytes_ = total_use().on_heap();
  most_heap_bytes_ = least_heap_bytes_;
}

}  // namespace kvx::core
