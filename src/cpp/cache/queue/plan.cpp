#include <algorithm>

#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cache/attend/attend_call.h"
#include "cache/paging/reservation.h"
#include "cache/state.h"
#include "kvx/cuda.h"

namespace kvx {
namespace {

using core::Access;

// The most entries that a group's table can have.
int64_t most_blocks(const Layout& layout, int group, const PlanOptions& options) {
  const int64_t size = layout.block_size, all = ceil_div(options.max_tokens, size);
  const int64_t window = layout.groups[group].window;
  const int64_t held = window + layout.max_rollback + options.queries;
  return window ? std::min(all, layout.sink_blocks + held / size + 2) : all;
}

std::string why_not(const Batch& batch, const PlanOptions& options) {
  const Layout& layout = Access::cache(batch)->layout;
  const auto check = [](const char* name, int64_t value, int64_t most) {
    if (value < 1 || value > most)
      fail("plan: ", name, " is ", value, " but must be from 1 to ", most, ".");
  };
  check("query_heads", options.query_heads, kMaxHeads);
  check("max_tokens", options.max_tokens, kMaxTokens);
  check("queries", options.queries, options.max_tokens);
  if (Access::members(batch).empty()) return "the batch is empty.";
  if (layout.sparse) return "the host takes part in each sparse step. Leave out sparse.";
  if (layout.exact_layers) return "exact tokens move with each step. Pass exact_tokens=(0, 0).";
  for (const LayerLayout& layer : layout.layers) {
    if (options.query_heads % layer.keys.heads == 0) continue;
    return text("query_heads is ", options.query_heads, ", which is no multiple of a layer's ",
                layer.keys.heads, " KV heads.");
  }
  for (const core::SequenceState* member : Access::members(batch)) {
    member->check_between_steps("plan");
    if (member->contents.claimed <= options.max_tokens) continue;
    return text("a sequence holds ", member->contents.claimed, " tokens. Raise max_tokens.");
  }
  return {};
}

// It needs the cache's lock. Null if there is a `reason`.
std::unique_ptr<DevicePlan> draft(const Batch& batch, const PlanOptions& options,
                                  std::string& reason) {
  if (reason = why_not(batch, options); !reason.empty()) return nullptr;
  core::CacheState& cache = *Access::cache(batch);
  PlanShape shape{std::ssize(Access::members(batch)), options.queries,
                  static_cast<int>(options.query_heads)};
  for (int group = 0; group < cache.groups(); ++group) {
    shape.blocks.push_back(most_blocks(cache.layout, group, options));
  }
  return cache.storage.manager().plan(shape, reason);
}

std::unique_ptr<DevicePlan> checked_draft(const Batch& batch, const PlanOptions& options) {
  std::string reason;
  std::unique_ptr<DevicePlan> plan = draft(batch, options, reason);
  if (!plan) fail("plan: ", reason);
  return plan;
}

}  // namespace

class Plan::State {
 public:
  State(const Batch& batch, const PlanOptions& options, const Tensor* workspace)
      : batch_(batch),
        cache_(*Access::cache(batch)),
        members_(Access::members(batch_)),
        options_(options),
        segments_(members_.size()) {
    const auto lock = cache_.enter();
    const int64_t bytes = checked_draft(batch, options)->workspace_bytes();
    if (workspace) check_workspace(*workspace, bytes);
    for (int group = 0; group < cache_.groups(); ++group) {
      int64_t& demand = cache_.scratch.demand[group] = 0;
      for (const core::SequenceState* member : members_) {
        // One more for a shared last block.
        const int64_t held = member->contents.tables[group].size();
        demand += std::max<int64_t>(most_blocks(cache_.layout, group, options) - held, 0) + 1;
      }
    }
    cache_.storage.make_room("plan", cache_.scratch.demand);
    plan_ = checked_draft(batch, options);  // that room may have made a layer spill
    plan_->bind(workspace);
  }

  void advance() {
    const auto lock = cache_.enter();
    check_current("advance");
    for (const core::SequenceState* member : members_) {
      member->check_between_steps("advance");
      if (member->contents.claimed + options_.queries <= options_.max_tokens) continue;
      fail("advance: a sequence holds ", member->contents.claimed,
           " tokens, and the plan's max_tokens is ", options_.max_tokens,
           ". Make a new plan with a greater one.");
    }
    for (Segment& segment : segments_) segment = {nullptr, 0, options_.queries, 0, 0};
    core::SlotReservation claim(cache_, members_, 0, segments_);
    check_tables_fit(claim);
    claim.reserve("advance");
    check_current("advance");
    claim.commit();
    try {
      for (int group = 0; group < cache_.groups(); ++group) update(group);
    } catch (...) {
      for (core::SequenceState* member : members_) {
        cache_.truncate(member->contents, member->contents.length());
      }
      throw;
    }
    for (core::SequenceState* member : members_) {
      std::ranges::fill(member->contents.lengths, member->contents.claimed);
    }
    advanced_at_ = members_[0]->contents.claimed;
  }

  void run(int64_t index, const Tensor& q, const AttendOptions& options) {
    const auto lock = cache_.enter();
    const int layer = cache_.checked_layer("run", index);
    const LayerLayout& layout = cache_.layout.layers[layer];
    const Checks checks{"run", cache_.storage.device().id()};
    check_current("run");
    check_arguments(checks, layout, q, options);
    for (int64_t i = 0; i < std::ssize(segments_); ++i) {
      segments_[i] = {nullptr, options_.max_tokens, options_.queries, i, 0};
    }
    core::AttendCall call(checks, q, options, segments_, layout.keys.dim, true);
    call.set_window(cache_.layout.groups[layout.group].window, cache_.layout.sink_tokens,
                    cache_.scratch.positions, [](const Segment&, int64_t at) { return at; });
    call.set_results(layout.values.dim, [](const Tensor& like) { return like; });
    const LayerPlanes pools = cache_.storage.manager().planes(layer);
    call.job.keys = pools.keys;
    call.job.values = pools.values;
    TransferJob store{pools.keys, pools.values};
    if (options.k) store.k = as_rows(*options.k), store.v = as_rows(*options.v);
    plan_->run(layer, options.k ? &store : nullptr, call.job, is_in_step());
  }

 private:
  // Whether the tables on the device are the sequences' own, as far as a quick look tells.
  bool is_in_step() const {
    return advanced_at_ > 0 && !members_[0]->freed && members_[0]->contents.claimed == advanced_at_;
  }

  void check_workspace(const Tensor& workspace, int64_t bytes) const {
    const Checks checks{"plan", cache_.storage.device().id()};
    checks.resident("workspace", workspace);
    checks.writable("workspace", workspace);
    if (workspace.ndim == 1 && workspace.strides[0] == 1 && row_major_bytes(workspace) >= bytes)
      return;
    fail("plan: workspace has shape ", shape_text(workspace), " and type ", workspace.dtype.name(),
         ", but must be 1-D and contiguous, with at least ", bytes, " bytes.");
  }

  void check_current(const char* operation) const {
    if (plan_->is_current()) return;
    fail(operation, ": the cache's memory has moved since the plan was made. Make a new plan, and",
         " capture it again. cache.reserve, before planning, leaves room for other sequences.");
  }

  // A checkpoint can keep more than the window does.
  void check_tables_fit(const core::SlotReservation& claim) const {
    for (int group = 0; group < cache_.groups(); ++group) {
      for (size_t i = 0; i < members_.size(); ++i) {
        const int64_t end = members_[i]->contents.claimed + options_.queries;
        const int64_t blocks = ceil_div(end, cache_.layout.block_size) - claim.gap_after(i, group);
        if (blocks <= most_blocks(cache_.layout, group, options_)) continue;
        fail("advance: sequence ", i, " holds more than its window. Step it without the plan.");
      }
    }
  }

  void update(int group) {
    for (int64_t i = 0; i < std::ssize(members_); ++i) {
      const core::Contents& contents = members_[i]->contents;
      const int64_t gap = contents.gap(group);
      segments_[i] = {contents.tables[group].data(),
                      contents.claimed - gap,
                      options_.queries,
                      i,
                      0,
                      contents.gap_begin(),
                      gap};
    }
    plan_->update(group, segments_);
  }

  void check_arguments(const Checks& checks, const LayerLayout& layout, const Tensor& q,
                       const AttendOptions& options) const {
    if (options.positions || options.blocks || options.sparse || options.importance ||
        (options.return_lse && !options.lse)) {
      fail("run: a plan takes no positions, blocks, sparse or importance, and needs a tensor for",
           " the log-sum-exp. Use attend for those.");
    }
    if (!options.out) fail("run: out is missing, and a plan allocates nothing. Pass one.");
    if (!options.k != !options.v) fail("run: pass both k and v, or neither.");
    const auto check = [&](const char* name, const Tensor* tensor, int64_t heads, int64_t dim) {
      if (!tensor) return;
      checks.floats(name, *tensor);
      checks.same_shape(name, *tensor,
                        {nullptr, kFloat32, {std::ssize(members_), options_.queries, heads, dim}});
    };
    check("q", &q, options_.query_heads, layout.keys.dim);
    check("k", options.k, layout.keys.heads, layout.keys.dim);
    check("v", options.v, layout.values.heads, layout.values.dim);
    const std::pair<const char*, const Tensor*> inputs[] = {{"q", &q},
                                                            {"k", options.k},
                                                            {"v", options.v},
                                                            {"mask", options.mask},
                                                            {"sink_logits", options.sink_logits},
                                                            {"lse", options.lse}};
    checks.resident("out", *options.out);
    for (const auto& [name, tensor] : inputs) {
      if (!tensor) continue;
      checks.resident(name, *tensor);
      if (options.lse && tensor != options.lse && may_overlap(*tensor, *options.lse)) {
        fail("run: lse overlaps ", name, ". Give it memory of its own.");
      }
      if (may_overlap(*tensor, *options.out))
        fail("run: out overlaps ", name, ". Give it memory of its own.");
    }
  }

  const Batch batch_;  // keeps the cache and the members alive
  core::CacheState& cache_;
  const core::Sequences members_;
  const PlanOptions options_;
  std::vector<Segment> segments_;
  std::unique_ptr<DevicePlan> plan_;
  int64_t advanced_at_ = 0;  // the first sequence's length after the latest `advance`
};

std::optional<std::string> Plan::unsupported(const Batch& batch, const PlanOptions& options) {
  const auto lock = Access::cache(batch)->enter();
  std::string reason;
  return draft(batch, options, reason) ? std::nullopt : std::optional(reason);
}

int64_t Plan::workspace_bytes(const Batch& batch, const PlanOptions& options) {
  const auto lock = Access::cache(batch)->enter();
  return checked_draft(batch, options)->workspace_bytes();
}

Plan::Plan(const Batch& batch, const PlanOptions& options, const Tensor* workspace)
    : state_(std::make_unique<State>(batch, options, workspace)) {}

Plan::~Plan() = default;
Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;

void Plan::advance() { state_->advance(); }

void Plan::run(int64_t layer, const Tensor& q, const AttendOptions& options) {
  state_->run(layer, q, options);
}

}  // namespace kvx
