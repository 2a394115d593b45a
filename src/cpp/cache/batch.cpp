#include <unordered_map>

#include "base/message.h"
#include "cache/attend/step.h"
#include "cache/edit/selection.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {
namespace {

void check_one_each(const char* operation, const char* name, size_t given, size_t sequences) {
  if (given != sequences) {
    fail(operation, ": ", name, " has ", given, " entries but the batch has ", sequences,
         " sequences. Give one for each.");
  }
}

}  // namespace

Batch::Batch(std::shared_ptr<core::CacheState> cache, std::vector<Sequence> sequences)
    : cache_(std::move(cache)), sequences_(std::move(sequences)) {
  const auto lock = cache_->lock();
  std::unordered_map<const core::SequenceState*, size_t> places;
  for (const Sequence& sequence : sequences_) {
    core::SequenceState* const state = sequence.state_.get();
    const size_t place = states_.size();
    if (state->shared_cache() != cache_) {
      fail("batch: sequence ", place, " belongs to another cache. Batch it with that cache.");
    }
    state->check_live("batch");
    if (const auto [earlier, is_new] = places.emplace(state, place); !is_new) {
      fail("batch: entries ", earlier->second, " and ", place,
           " are the same sequence. Use fork() for a second copy.");
    }
    states_.push_back(state);
  }
}

void Batch::append(int64_t layer, const Tensor& k, const Tensor& v, Counts counts) {
  core::LayerStep("append", *cache_, layer, {states_, true, counts}).append(k, v);
}

Attention Batch::attend(int64_t layer, const Tensor& q, const AttendOptions& options,
                        Counts counts) {
  return core::LayerStep("attend", *cache_, layer, {states_, true, counts}).attend(q, options);
}

void Batch::reorder(std::span<const int64_t> indices) {
  const auto lock = cache_->enter();
  const int64_t size = std::ssize(states_);
  if (std::ssize(indices) != size) {
    fail("reorder: indices has ", indices.size(), " entries but the batch has ", size,
         " sequences. To change their number, fork or free some and make a new batch.");
  }
  for (const core::SequenceState* state : states_) state->check_between_steps("reorder");
  std::vector<std::pair<core::Contents*, core::Contents>> changes;
  for (int64_t i = 0; i < size; ++i) {
    if (indices[i] < 0 || indices[i] >= size) {
      fail<std::out_of_range>("reorder: indices[", i, "] is ", indices[i],
                              " but the batch has sequences 0 to ", size - 1, ".");
    }
    if (indices[i] == i) continue;
    changes.emplace_back(&states_[i]->contents(), states_[indices[i]]->contents());
  }
  // All are shared before any is released, so that no block is free in between.
  for (const auto& [target, contents] : changes) cache_->share(contents);
  for (auto& [target, contents] : changes) {
    cache_->truncate(*target, 0);
    *target = std::move(contents);
  }
  cache_->settle_memory();
}

void Batch::accept(std::span<const int64_t> drafted,
                   std::span<const std::vector<int64_t>> indices) {
  check_one_each("accept", "drafted", drafted.size(), states_.size());
  check_one_each("accept", "indices", indices.size(), states_.size());
  std::vector<core::Selection> selections;
  for (size_t i = 0; i < states_.size(); ++i) {
    selections.push_back({states_[i], drafted[i], indices[i]});
  }
  const auto lock = cache_->enter();
  core::select_tokens("accept", *cache_, selections);
}

void Batch::keep(std::span<const std::vector<int64_t>> indices) {
  check_one_each("keep", "indices", indices.size(), states_.size());
  std::vector<core::Selection> selections;
  for (size_t i = 0; i < states_.size(); ++i) {
    selections.push_back({states_[i], std::nullopt, indices[i]});
  }
  const auto lock = cache_->enter();
  core::select_tokens("keep", *cache_, selections);
}

}  // namespace kvx
