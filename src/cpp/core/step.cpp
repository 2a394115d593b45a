#include "core/step.h"

#include <algorithm>

#include "core/host_tensor.h"
#include "core/limits.h"
#include "core/message.h"

namespace kvx::core {
namespace {

int64_t tokens_of(const Tensor& tensor) { return tensor.shape[tensor.ndim - 3]; }

}  // namespace

LayerStep::LayerStep(const char* operation, CacheState& cache, int64_t layer, Sequences members,
                     bool batched, Counts counts)
    : lock_(cache.mutex),
      cache_(cache),
      manager_(cache.storage.manager()),
      checks_{operation, manager_.device()},
      layer_(cache.checked_layer(operation, layer)),
      layout_(cache.layout.layers[layer_]),
      members_(members),
      batched_(batched),
      counts_(counts) {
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
  cache_.segments.clear();
  int64_t first = 0;
  for (int64_t i = 0; i < std::ssize(members_); ++i) {
    const Contents& contents = members_[i]->contents;
    const int64_t count = counts_ ? (*counts_)[i] : tokens_of(tensor);
    const int64_t end = contents.lengths[layer_] + (appended ? count : 0);
    if (end > kMaxTokens) {
      fail(checks_.operation, ": a sequence would hold ", end, " tokens, but the limit is ",
           kMaxTokens, ".");
    }
    cache_.segments.push_back({contents.table.data(), end, count, i, first});
    if (counts_) first += count;
  }
  if (counts_ && first != tokens_of(tensor)) {
    fail(checks_.operation, ": counts adds up to ", first, " but ", name, " has ",
         tokens_of(tensor), " tokens.");
  }
}

template <class Then>
void LayerStep::store_then(const Tensor& k, const Tensor& v, Then then) {
  cache_.claim(checks_.operation, members_, cache_.segments);
  try {
    const LayerPools pools = manager_.pools(layer_);
    manager_.store({pools.keys, pools.values, as_rows(k), as_rows(v), cache_.segments});
    then();
  } catch (...) {
    for (SequenceState* member : members_) cache_.release_tail(member->contents);
    throw;
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    members_[i]->contents.lengths[layer_] = cache_.segments[i].end;
  }
}

void LayerStep::append(const Tensor& k, const Tensor& v) {
  check_keys_and_values(k, v);
  split("k", k, true);
  store_then(k, v, [] {});
}

Tensor LayerStep::checked_out(const Tensor& q, const Tensor* out) const {
  Tensor wanted = q;
  wanted.shape[q.ndim - 1] = layout_.values.dim;
  if (!out) return manager_.allocate(wanted);
  checks_.floats("out", *out);
  if (!std::equal(&out->shape[0], &out->shape[0] + out->ndim, &wanted.shape[0],
                  &wanted.shape[0] + wanted.ndim)) {
    fail("attend: out has shape ", shape_text(*out), " but the result has shape ",
         shape_text(wanted), ".");
  }
  checks_.writable("out", *out);
  return *out;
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

  // Unless they are packed, the queries may be fewer or more than the appended tokens.
  const auto set_counts = [&](const Tensor& tensor) {
    if (counts_) return;
    for (Segment& segment : cache_.segments) segment.count = tokens_of(tensor);
  };
  set_counts(q);
  for (const Segment& segment : cache_.segments) {
    if (options.causal && segment.end > 0 && segment.count > segment.end) {
      fail("attend: q has ", segment.count, " tokens but layer ", layer_, " holds only ",
           segment.end, batched_ ? text(" in sequence ", segment.batch) : "",
           ". Causal queries are the last tokens: append them first, or pass causal=False.");
    }
  }

  AttendJob job;
  job.keys.dim = layout_.keys.dim;
  job.segments = cache_.segments;
  job.query_heads = static_cast<int>(q.shape[q.ndim - 2]);
  job.q = as_rows(q);
  checks_.add_numbers(job, options);
  if (options.mask) checks_.add_mask(job, *options.mask, batched_);
  if (options.sink_logits) checks_.add_sink_logits(job, *options.sink_logits);

  Attention result{checked_out(q, options.out), std::nullopt};
  // Kernels write some rows before they have read others.
  bool staged = false;
  for (const Tensor* input : {&q, options.mask, options.sink_logits}) {
    staged |= options.out && input && may_overlap(*input, result.out);
  }
  const Tensor target = staged ? manager_.allocate(result.out) : result.out;
  job.out = as_rows(target);
  if (options.return_lse) {
    Tensor like = q;
    like.dtype = kFloat32;
    like.shape[q.ndim - 1] = 1;
    result.lse = manager_.allocate(like);
    job.lse = as_rows(*result.lse);
    --result.lse->ndim;
  }

  const auto run = [&] {
    set_counts(q);
    const LayerPools pools = manager_.pools(layer_);
    job.keys = pools.keys;
    job.values = pools.values;
    manager_.attend(job);
    manager_.synchronize();
  };
  if (k) {
    set_counts(*k);
    store_then(*k, *v, run);
  } else {
    run();
  }
  if (staged) copy_host(result.out, target);
  return result;
}

}  // namespace kvx::core
