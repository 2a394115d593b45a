#include "cache/attend/step.h"

#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cache/attend/attend_call.h"
#include "cache/exact/exact_step.h"
#include "cache/sparse/sparse_step.h"

namespace kvx::core {
namespace {

int64_t tokens_of(const Tensor& tensor) { return tensor.shape[tensor.ndim - 3]; }

}  // namespace

LayerStep::LayerStep(const char* operation, CacheState& cache, int64_t layer, Sequences members,
                     bool batched, Counts counts)
    : lock_(cache.enter()),
      cache_(cache),
      manager_(cache.storage.manager()),
      checks_{operation, cache.storage.device().id()},
      layer_(cache.checked_layer(operation, layer)),
      layout_(cache.layout.layers[layer_]),
      members_(members),
      batched_(batched),
      counts_(counts),
      segments_(cache.scratch.segments) {
  for (const SequenceState* member : members) member->check_live(operation);
  if (!counts) return;
  if (counts->size() != members.size()) {
    fail(operation, ": counts has ", counts->size(), " entries but the batch has ", members.size(),
         " sequences. Give one for each; 0 skips a sequence.");
  }
  for (int64_t count : *counts) {
    if (count < 0 || count > kMaxTokens) {
      fail(operation, ": counts holds ", count, " but must be from 0 to ", kMaxTokens, ".");
    }
  }
}

std::optional<int64_t> LayerStep::batch_axis() const {
  if (!batched_ || counts_) return std::nullopt;
  return std::ssize(members_);
}

void LayerStep::check_keys_and_values(const Tensor& k, const Tensor& v) const {
  checks_.floats("k", k);
  checks_.floats("v", v);
  checks_.token_shape("k", k, layer_, batch_axis(), layout_.keys.heads, layout_.keys.dim);
  checks_.token_shape("v", v, layer_, batch_axis(), layout_.values.heads, layout_.values.dim);
  if (tokens_of(k) != tokens_of(v)) {
    fail(checks_.operation, ": k has ", tokens_of(k), " tokens but v has ", tokens_of(v),
         ". They must be the same tokens.");
  }
}

void LayerStep::split(const char* name, const Tensor& tensor, bool appended) {
  segments_.clear();
  int64_t first = 0;
  for (int64_t i = 0; i < std::ssize(members_); ++i) {
    const Contents& contents = members_[i]->contents;
    const int64_t count = counts_ ? (*counts_)[i] : tokens_of(tensor);
    const int64_t end = contents.lengths[layer_] + (appended ? count : 0);
    if (end > kMaxTokens) {
      fail(checks_.operation, ": a sequence would hold ", end, " tokens, but the limit is ",
           kMaxTokens, ".");
    }
    segments_.push_back({contents.tables[layout_.group].data(), end, count, i, first});
    Segment& segment = segments_.back();
    segment.gap_begin = contents.gap_begin();
    segment.gap = appended ? claim().gap_after(i, layout_.group) * cache_.layout.block_size
                           : contents.gap(layout_.group);
    segment.end -= segment.gap;
    const auto [lacks_from, lacks_to] = contents.missing(layout_.group);
    segment.first_held = lacks_from < lacks_to ? lacks_to : 0;
    if (counts_) first += count;
  }
  if (counts_ && first != tokens_of(tensor)) {
    fail(checks_.operation, ": counts adds up to ", first, " but ", name, " has ",
         tokens_of(tensor), " tokens.");
  }
}

void LayerStep::set_counts(const Tensor& tensor) {
  if (counts_) return;
  for (Segment& segment : segments_) segment.count = tokens_of(tensor);
}

template <class Then>
void LayerStep::store_then(const Tensor& k, const Tensor& v, bool awaited, Then then) {
  const std::optional<Tensor> own_k = cache_.storage.copy_if_in_planes(layer_, k);
  const std::optional<Tensor> own_v = cache_.storage.copy_if_in_planes(layer_, v);
  set_counts(k);
  claim().reserve(checks_.operation);
  ExactStep exact(cache_, members_, layer_);
  if (layout_.has_exact_copy) exact.reserve(checks_.operation, segments_);
  claim().commit();
  for (size_t i = 0; i < members_.size(); ++i) {
    segments_[i].blocks = members_[i]->contents.tables[layout_.group].data();
  }
  try {
    const LayerPlanes pools = manager_.planes(layer_);
    const TransferJob job{.keys = pools.keys,
                          .values = pools.values,
                          .k = as_rows(own_k ? *own_k : k),
                          .v = as_rows(own_v ? *own_v : v),
                          .segments = segments_,
                          .awaited = awaited};
    manager_.store(job);
    if (layout_.has_exact_copy) exact.store(job);
    for (const Segment& segment :
         std::span(segments_).first(layout_.summaries.count ? members_.size() : 0)) {
      const Contents& contents = members_[segment.batch]->contents;
      zero_importance(cache_, contents, layer_, segment.end - segment.count, segment.end);
      refresh_anchors(cache_, contents, layer_, segment.end - segment.count, segment.end,
                      segment.end);
    }
    then();
  } catch (...) {
    for (SequenceState* member : members_) {
      Contents& contents = member->contents;
      const int64_t written = std::ranges::max(contents.lengths);
      if (contents.claimed > written) contents.go_back(written);
      cache_.release_tail(contents);
    }
    throw;
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    members_[i]->contents.lengths[layer_] = segments_[i].end + segments_[i].gap;
  }
}

void LayerStep::append(const Tensor& k, const Tensor& v) {
  check_keys_and_values(k, v);
  split("k", k, true);
  store_then(k, v, false, [] {});
}

void LayerStep::add_importance(const AttendJob& job, const std::optional<AttendJob>& exact_job) {
  const LayerPlanes pools = manager_.planes(layer_);
  for (const AttendJob* part : {&job, exact_job ? &*exact_job : nullptr}) {
    if (!part) continue;
    manager_.add_importance({*part, job.lse, segments_, job.keys.block_size,
                             pools.summaries.importance, pools.keys.memory});
  }
  if (layout_.summaries.kind != Anchor::kDynamic) return;
  const int64_t size = job.keys.block_size;
  for (const Segment& segment : job.segments) {
    const int64_t full = segment.count ? segment.end / size : 0;
    manager_.summarize({pools.keys, pools.summaries, {segment.blocks, segment.blocks + full}});
  }
}

Attention LayerStep::attend(const Tensor& q, const AttendOptions& options) {
  const Tensor *k = options.k, *v = options.v;
  checks_.floats("q", q);
  checks_.token_shape("q", q, layer_, batch_axis(), layout_.keys.heads, layout_.keys.dim, true);
  if (!k != !v) fail("attend: ", k ? "k" : "v", " is given alone. Pass both k and v, or neither.");
  if (k) check_keys_and_values(*k, *v);
  if (k && counts_ && tokens_of(*k) != tokens_of(q)) {
    fail("attend: q has ", tokens_of(q), " tokens but k has ", tokens_of(*k),
         ", and counts describes both. Call append first, with its own counts.");
  }
  split(k ? "k" : "q", k ? *k : q, k != nullptr);
  set_counts(q);

  AttendCall call(checks_, q, options, segments_, layout_.keys.dim, batched_);
  // Callers give RoPE positions, while windows count the tokens that `keep` has left.
  const auto index_of = [this](const Segment& segment, int64_t position) {
    const PositionMap& map = members_[segment.batch]->contents.positions;
    if (const auto index = map.index(position)) return *index;
    fail("attend: positions holds ", position, ", the position of a token that keep has evicted.",
         " Count from seq.position, not from len(seq).");
  };
  call.set_window(cache_.layout.groups[layout_.group].window, cache_.layout.sink_tokens,
                  cache_.scratch.positions, index_of);
  SparseStep sparse(cache_, members_, layer_, checks_, options, call.job, batched_);
  // The host copies such queries, which earlier work in a shared queue may still be making.
  for (const Tensor* result : {options.out, options.lse}) {
    if (result && may_overlap(q, *result) && get_device(q.device).shares_host_memory())
      manager_.synchronize();
  }
  call.set_results(layout_.values.dim, allocate_like);
  Tensor own_lse;
  if (options.importance) {
    if (!options.return_lse && !options.lse) {
      own_lse = allocate_like(*AttendCall::result_shapes(q, layout_.values.dim).lse);
      call.job.lse = as_head_numbers(own_lse);
    }
    for (SequenceState* member : members_) {
      cache_.own_blocks("attend", member->contents, layout_.group, 0, member->contents.claimed);
    }
  }
  const auto find_pools = [&] {
    const LayerPlanes pools = manager_.planes(layer_);
    call.job.keys = pools.keys;
    call.job.values = pools.values;
  };
  find_pools();
  // The plan of any other job depends on the tokens that are about to be stored.
  const bool plain = !sparse.may_skip_blocks() && !layout_.has_exact_copy;
  if (plain) manager_.prepare(call.job);

  const auto run = [&] {
    set_counts(q);
    find_pools();  // they may have grown
    AttendJob& job = call.job;
    const std::span<Segment> seen = sparse.may_skip_blocks() ? sparse.narrow(job) : segments_;
    job.segments = seen;
    ExactStep exact(cache_, members_, layer_);
    std::optional<AttendJob> exact_job;
    if (layout_.has_exact_copy) exact_job = exact.attend(job, seen, call.out());
    if (!plain) manager_.prepare(job);
    manager_.prefetch_spilled(layer_, job);
    manager_.attend(job);
    manager_.deliver();
    if (options.importance) add_importance(job, exact_job);
  };
  k ? store_then(*k, *v, true, run) : run();
  return call.finish();
}

}  // namespace kvx::core
