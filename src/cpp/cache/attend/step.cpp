#include "cache/attend/step.h"

#include <algorithm>

#include "backend/devices.h"
#include "backend/limits.h"
#include "backend/no_wait.h"
#include "base/message.h"
#include "base/scope_exit.h"
#include "cache/attend/attend_call.h"
#include "cache/attend/long_call.h"
#include "cache/sparse/summaries.h"

namespace kvx::core {

bool can_attend_to_latents(const Layout& layout, int layer) {
  const LayerLayout& stored = layout.layers[layer];
  return !stored.is_centred() && !stored.has_exact_copy && !layout.sparse && !stored.shift;
}

LayerStep::LayerStep(const char* operation, CacheState& cache, int64_t layer,
                     const StepTarget& target)
    : lock_(cache.enter()),
      cache_(cache),
      manager_(cache.storage().manager()),
      checks_{operation, cache.device().id()},
      layer_(cache.checked_layer(operation, layer)),
      layout_(cache.layout().layers[layer_]),
      target_(target),
      memory_(cache.step_memory()),
      segments_(memory_.segments_) {
  for (const SequenceState* member : target.members) member->check_live(operation);
  if (target.counts) check_counts(operation, *target.counts, target.members.size());
}

// Handles may have been dropped during a long step, and their memory should not wait for the next.
LayerStep::~LayerStep() { cache_.cache_lock().release_dropped(); }

// Makes a segment for each sequence, as the layer will be after the call. The tokens of `tensor`
// are the layer's last ones, or else are about to be appended.
void LayerStep::make_segments(const char* name, const Tensor& tensor, bool is_appended) {
  segments_.clear();
  memory_.growths_.clear();
  int64_t first = 0;
  for (int64_t i = 0; i < std::ssize(target_.members); ++i) {
    PagedTokens& tokens = target_.members[i]->contents().tokens;
    const int64_t count = target_.counts ? (*target_.counts)[i] : count_tokens(tensor);
    const int64_t length = tokens.length(layer_) + (is_appended ? count : 0);
    if (length > kMaxTokens) {
      fail(checks_.operation, ": a sequence would hold ", length, " tokens, but the limit is ",
           kMaxTokens, ".");
    }
    const int64_t gap =
        tokens.gap_blocks_at(layout_.layer_group, length) * cache_.layout().block_size;
    const TokenRange missing = tokens.missing(layout_.layer_group);
    segments_.push_back({.blocks = tokens.table(layout_.layer_group).data(),
                         .end = length - gap,
                         .count = count,
                         .batch = i,
                         .first = first,
                         .gap_begin = tokens.gap_begin(),
                         .gap = gap,
                         .first_held = missing.empty() ? 0 : missing.end});
    memory_.growths_.push_back({&tokens, length});
    if (target_.counts) first += count;
  }
  if (target_.counts && first != count_tokens(tensor)) {
    fail(checks_.operation, ": counts adds up to ", first, " but ", name, " has ",
         count_tokens(tensor), " tokens.");
  }
}

// Unless the tensors are packed, the queries may be fewer or more than the appended tokens.
void LayerStep::set_counts(const Tensor& tensor) {
  if (target_.counts) return;
  for (Segment& segment : segments_) segment.count = count_tokens(tensor);
}

// Frames are fixed before the step's undo is made, as the undo could not take one back.
void LayerStep::prepare_centring(const Tensor* q, const Tensor* k, const Tensor* v) {
  if (!layout_.is_centred()) return;
  for (Segment& segment : segments_) {
    Contents& contents = target_.members[segment.batch]->contents();
    memory_.centring_.prepare(checks_.operation, contents, layer_, segment,
                              {q, k, v, target_.counts.has_value()});
    segment.frame = contents.tokens.frames()[layer_];
  }
}

void LayerStep::set_planes(AttendJob& job) {
  job.precision = layout_.precision;
  const LayerPlanes planes = manager_.planes(layer_);
  job.keys = planes.keys;
  job.values = weighs_keys_ ? planes.keys : planes.values;
}

double LayerStep::work_of_attend(const AttendJob& job, const AttendOptions& options,
                                 bool is_sparse) const {
  const Layout& layout = cache_.layout();
  const auto tokens_read_for = [&](const Segment& segment) {
    if (!is_sparse || segment.count != 1) return most_seen_tokens(job.rule);
    if (const Tensor* const blocks = options.blocks) {
      return blocks->shape[blocks->ndim - 1] * layout.block_size;
    }
    if (layout.has_sketches()) return segment.end;
    const SparseRule& rule = options.sparse ? *options.sparse : layout.sparse->rule;
    const int64_t anchors = segment.end / layout.block_size;
    return anchors + rule.init_tokens + rule.pick_tokens + rule.local_tokens;
  };
  double work = options.k ? store_work(options.k->size() + options.v->size()) : 0;
  for (const Segment& segment : segments_) {
    const int64_t tokens = std::min(segment.end, tokens_read_for(segment));
    work += attention_work(segment.count, tokens, job.query_heads, layout_.keys.heads,
                           layout_.keys.dim + layout_.values.dim);
  }
  return work;
}

// A step calls this before it changes anything.
void LayerStep::make_stoppable_if_long(double work) {
  if (!should_be_stoppable(cache_.device(), work)) return;
  stoppable_.emplace();
  if (has_room_for_undo_ && StepUndo::has_room(cache_, memory_.growths_)) {
    undo_.emplace(cache_, target_.members, memory_.growths_);
  }
}

// Runs a step, and settles the undo that it may have made, and then the cache's memory.
template <class Step>
void LayerStep::run_step(StepKind kind, const Step& step) {
  bool has_succeeded = false;
  const ScopeExit end([&] {
    stoppable_.reset();
    undo_.reset();
    if (has_succeeded) cache_.exact_trimmer().finish_step(target_.members, layer_, kind);
    cache_.settle_memory();
  });
  try {
    step();
  } catch (const CacheFullError&) {
    // The step may fit without the blocks that the undo holds.
    if (!undo_) throw;
    undo_.reset();
    has_room_for_undo_ = false;
    step();
  }
  if (undo_) undo_->dismiss();
  has_succeeded = true;
}

// Appends `k` and `v` and runs `then`. The layer's lengths grow only if both succeed. The store
// `is_awaited` if `then` delivers its results.
template <class Then>
void LayerStep::store_then(const Tensor& k, const Tensor& v, bool is_awaited, const Then& then) {
  const std::optional<Tensor> k_copy = cache_.storage().copy_if_in_planes(layer_, k);
  const std::optional<Tensor> v_copy = cache_.storage().copy_if_in_planes(layer_, v);
  set_counts(k);
  cache_.reserver().prepare(checks_.operation, memory_.growths_);
  if (layout_.has_exact_copy) {
    memory_.exact_.prepare_store(checks_.operation, target_.members, layer_, segments_);
  }
  cache_.reserver().commit(memory_.growths_);
  // The tables may have grown.
  for (Segment& segment : segments_) {
    segment.blocks = tokens_of(segment).table(layout_.layer_group).data();
  }
  try {
    store(k_copy ? *k_copy : k, v_copy ? *v_copy : v, is_awaited);
    then();
  } catch (...) {
    for (SequenceState* member : target_.members) cache_.abandon_step(member->contents());
    throw;
  }
  for (const Growth& growth : memory_.growths_) growth.tokens->mark_written(layer_, growth.length);
}

void LayerStep::store(const Tensor& k, const Tensor& v, bool is_awaited) {
  const LayerPlanes planes = manager_.planes(layer_);
  const TransferJob job{.keys = planes.keys,
                        .values = planes.values,
                        .k = as_rows(k),
                        .v = as_rows(v),
                        .segments = segments_,
                        .awaited = is_awaited};
  if (layout_.has_exact_copy) {
    memory_.exact_.store(manager_, target_.members, layer_, job);
  } else {
    manager_.store(job);
  }
  for (size_t i = 0; layout_.is_centred() && i < segments_.size(); ++i) {
    memory_.centring_.complete_cohort(target_.members[i]->contents(), layer_,
                                      memory_.growths_[i].length);
  }
  throw_if_stopped();
  if (layout_.summaries.count == 0) return;
  for (const Segment& segment : segments_) {
    const TokenRange stored{segment.end - segment.count, segment.end};
    zero_importance(cache_.storage(), tokens_of(segment), layer_, stored);
    refresh_anchors(cache_.storage(), tokens_of(segment), layer_, stored, segment.end);
  }
}

void LayerStep::append(const Tensor& k, const Tensor& v) {
  check_keys_and_values(checks_, cache_.layout(), layer_, target_, k, v);
  run_step(StepKind::kAppend, [&] {
    make_segments("k", k, true);
    prepare_centring(nullptr, &k, &v);
    make_stoppable_if_long(store_work(k.size() + v.size()));
    store_then(k, v, false, [] {});
  });
}

void LayerStep::note_queries(const Tensor& q) {
  check_queries(checks_, cache_.layout(), layer_, target_, q);
  run_step(StepKind::kAttend, [&] {
    make_segments("q", q, false);
    prepare_centring(&q, nullptr, nullptr);
    if (layout_.has_exact_copy) memory_.exact_.note_attended(target_.members, layer_, segments_);
  });
}

// Queries that a result will overwrite are copied first. Where the host makes that copy, earlier
// work on the device may still be computing them.
void LayerStep::wait_before_copying(const Tensor& q, const AttendOptions& options) {
  if (is_host(q.device) || current_no_wait()) return;
  for (const Tensor* result : {options.out, options.lse}) {
    if (result && may_overlap(q, *result) && get_device(q.device).shares_host_memory()) {
      manager_.synchronize();
    }
  }
}

void LayerStep::add_importance(const AttendJob& job, const std::optional<AttendJob>& exact_job) {
  const LayerPlanes planes = manager_.planes(layer_);
  const auto add_weights_of = [&](const AttendJob& part) {
    manager_.add_importance({.attention = part,
                             .lse = job.lse,
                             .sequences = segments_,
                             .block_size = job.keys.block_size,
                             .importance = planes.summaries.importance,
                             .memory = planes.keys.memory});
  };
  std::optional<ImportanceBackup> backup;
  if (stoppable_) backup.emplace(planes, segments_);
  add_weights_of(job);
  if (exact_job) add_weights_of(*exact_job);
  throw_if_stopped();
  if (backup) backup->dismiss();
  if (layout_.summaries.kind != Anchor::kDynamic) return;
  for (const Segment& segment : job.segments) {
    const int64_t full_blocks = segment.count > 0 ? segment.end / job.keys.block_size : 0;
    summarize_blocks(cache_.storage(), layer_, {segment.blocks, segment.blocks + full_blocks},
                     tokens_of(segment).frames());
  }
}

Attention LayerStep::attend(const Tensor& q, const AttendOptions& options) {
  check_attend_tensors(checks_, cache_.layout(), layer_, target_, q, options);
  Attention results;
  const StepKind kind = options.k ? StepKind::kAppendAndAttend : StepKind::kAttend;
  run_step(kind, [&] { results = try_attend(q, options); });
  cache_.exact_trimmer().warn_if_attended_late(target_.members, layer_, segments_);
  return results;
}

Attention LayerStep::attend_to_latents(const Tensor& q, const AttendOptions& options) {
  if (!can_attend_to_latents(cache_.layout(), layer_)) {
    fail("attend: latent attention takes no kv4, exact tokens, sparsity or shift.");
  }
  weighs_keys_ = true;
  return attend(q, options);
}

// Returns the job over the exact copies, if the layer has any.
std::optional<AttendJob> LayerStep::run_attention(AttendJob& job, std::span<Segment> seen,
                                                  const Tensor& out, bool is_sparse,
                                                  bool is_prepared) {
  std::optional<AttendJob> exact_job;
  if (layout_.has_exact_copy) {
    exact_job = memory_.exact_.split(target_.members, layer_, job, seen);
    if (manager_.attend_with_copies(job, cache_.exact().manager(layer_), *exact_job)) {
      return exact_job;
    }
    memory_.exact_.attend(layer_, *exact_job, job, out);
  }
  if (is_sparse) job.segments = memory_.sparse_.attend_by_sketches(target_.members, job);
  if (!is_prepared) manager_.prepare(job);
  manager_.prefetch_spilled(layer_, job);
  manager_.attend(job);
  return exact_job;
}

// The step's undo holds block numbers until run_step ends, so nothing here may renumber blocks.
Attention LayerStep::try_attend(const Tensor& q, const AttendOptions& options) {
  if (options.k) {
    make_segments("k", *options.k, true);
    set_counts(q);
  } else {
    make_segments("q", q, false);
  }

  AttendCall call(checks_, q, options, segments_, layout_.keys.dim, target_.is_batch);
  AttendJob& job = call.job();
  // Callers give RoPE positions, while windows count the tokens that `keep` has left.
  const auto index_of = [this](const Segment& segment, int64_t position) {
    const EditHistory& history = target_.members[segment.batch]->contents().history;
    if (const auto index = history.positions().index_of(position)) return *index;
    fail("attend: positions holds ", position, ", the position of a token that keep has evicted.",
         " Count from seq.position, not from len(seq).");
  };
  const Layout& layout = cache_.layout();
  call.set_window(layout.layer_groups[layout_.layer_group].window, layout.sinks_of(layout_),
                  memory_.positions_, index_of);
  if (layout_.shift && options.alibi) {
    fail("attend: alibi is given, but the layer has shift, which is for RoPE. Leave out one.");
  }
  const bool is_sparse = memory_.sparse_.begin(checks_, layer_, options, job, target_.is_batch);
  wait_before_copying(q, options);
  call.set_results(weighs_keys_ ? layout_.keys.dim : layout_.values.dim);
  const bool is_shifted = memory_.shift_.begin(target_.members, layout_, job);
  prepare_centring(&q, options.k, options.v);
  make_stoppable_if_long(work_of_attend(job, options, is_sparse));
  std::optional<ResultBackup> overwritten_inputs;
  if (stoppable_) overwritten_inputs.emplace(q, options);
  if (options.importance) {
    call.require_lse();
    for (const auto& [tokens, _] : memory_.growths_) {
      cache_.pager().unshare("attend", *tokens, layout_.layer_group,
                             {0, tokens->reserved_length()});
    }
  }
  // A plain job gets its workspace before anything is stored. Any other depends on the new tokens.
  const bool is_plain = !is_sparse && !layout_.has_exact_copy && !is_shifted;
  set_planes(job);
  if (is_plain) manager_.prepare(job);

  const auto run = [&] {
    set_counts(q);
    set_planes(job);  // they may have grown
    const std::span<Segment> seen =
        is_sparse ? memory_.sparse_.narrow(target_.members, job) : segments_;
    job.segments = seen;
    const ScopeExit drop_scratch([this] {
      memory_.exact_.finish();
      memory_.shift_.finish();
    });
    std::optional<AttendJob> exact_job;
    const auto attend_part = [&](AttendJob& part) {
      exact_job = run_attention(part, seen, call.out(), is_sparse, is_plain);
    };
    if (is_shifted) {
      memory_.shift_.run(manager_, job, attend_part);
    } else {
      attend_part(job);
    }
    manager_.deliver();
    throw_if_stopped();
    if (options.importance) add_importance(job, exact_job);
  };
  if (options.k) {
    store_then(*options.k, *options.v, true, run);
  } else {
    run();
  }
  if (overwritten_inputs) overwritten_inputs->dismiss();
  return call.take_results();
}

}  // namespace kvx::core
