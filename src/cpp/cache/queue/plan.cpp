// kvx::Plan: a batch's decoding step with all its memory fixed, so that a graph can capture it.
#include <algorithm>
#include <map>

#include "backend/limits.h"
#include "base/message.h"
#include "cache/attend/attend_call.h"
#include "cache/attend/tensor_options.h"
#include "cache/centring/calibration.h"
#include "cache/handles.h"
#include "kvx/cuda.h"

namespace kvx {
namespace {

// The most entries that a layer group's table can come to have under a plan.
int64_t most_blocks(const Layout& layout, int layer_group, const PlanOptions& options) {
  const int64_t all_blocks = ceil_div(options.max_tokens, layout.block_size);
  const int64_t window = layout.layer_groups[layer_group].window;
  if (!window) return all_blocks;
  const int64_t held_tokens = window + layout.max_rollback + options.queries;
  return std::min(all_blocks, layout.sink_blocks + held_tokens / layout.block_size + 2);
}

// The most exact copies that a sequence can come to have in one layer.
int64_t most_copies(const Layout& layout, const PlanOptions& options) {
  return std::min(layout.exact.first + layout.exact.last + options.queries, options.max_tokens);
}

std::string too_short_for_kv4(int64_t length) {
  return text("a sequence holds ", length, " tokens, and the host balances kv4 by the first ",
              core::kFrameTokens, ". Step it with attend until it has those.");
}

// Says why no device could have such a plan, or returns an empty string.
std::string why_no_plan(const Batch& batch, const PlanOptions& options) {
  const Layout& layout = core::cache_of(batch).layout();
  check_within("plan", "query_heads", options.query_heads, 1, kMaxHeads);
  check_within("plan", "max_tokens", options.max_tokens, 1, kMaxTokens);
  check_within("plan", "queries", options.queries, 1, options.max_tokens);
  if (core::members_of(batch).empty()) return "the batch is empty.";
  if (layout.sparse) return "the host takes part in each sparse step. Leave out sparse.";
  if (!layout.ropes.empty()) return "the host works out each shift. Call attend instead.";
  for (const LayerLayout& layer : layout.layers) {
    if (options.query_heads % layer.keys.heads == 0) continue;
    return text("query_heads is ", options.query_heads, ", which is no multiple of a layer's ",
                layer.keys.heads, " KV heads.");
  }
  for (const core::SequenceState* member : core::members_of(batch)) {
    member->check_between_steps("plan");
    const int64_t length = member->contents().tokens.length();
    if (length > options.max_tokens)
      return text("a sequence holds ", length, " tokens. Raise max_tokens.");
    if (layout.cohort_tokens && length < core::kFrameTokens) return too_short_for_kv4(length);
  }
  return {};
}

// Returns null, with a `reason`, if there can be no such plan. The caller holds the cache's lock.
std::unique_ptr<DevicePlan> try_device_plan(const Batch& batch, const PlanOptions& options,
                                            std::string& reason) {
  reason = why_no_plan(batch, options);
  if (!reason.empty()) return nullptr;
  core::CacheState& cache = core::cache_of(batch);
  PlanShape shape{.sequences = std::ssize(core::members_of(batch)),
                  .queries = options.queries,
                  .query_heads = static_cast<int>(options.query_heads)};
  for (int layer_group = 0; layer_group < std::ssize(cache.layout().layer_groups); ++layer_group) {
    shape.blocks.push_back(most_blocks(cache.layout(), layer_group, options));
  }
  shape.owners_of_copies.resize(cache.layout().layers.size());
  for (const int layer : cache.exact().layers()) {
    shape.owners_of_copies[layer] = &cache.exact().manager(layer);
  }
  shape.copies = most_copies(cache.layout(), options);
  return cache.storage().manager().plan(shape, reason);
}

std::unique_ptr<DevicePlan> make_device_plan(const Batch& batch, const PlanOptions& options) {
  std::string reason;
  std::unique_ptr<DevicePlan> plan = try_device_plan(batch, options, reason);
  if (!plan) fail("plan: ", reason);
  return plan;
}

// A plan can copy nothing, so its tensors must be on the device and apart from its results.
void check_in_place(const Checks& checks, const char* name, const Tensor& tensor,
                    const AttendOptions& options) {
  checks.resident(name, tensor);
  if (options.lse && &tensor != options.lse && may_overlap(tensor, *options.lse)) {
    fail("run: lse overlaps ", name, ". Give it memory of its own.");
  }
  if (may_overlap(tensor, *options.out)) {
    fail("run: out overlaps ", name, ". Give it memory of its own.");
  }
}

}  // namespace

class Plan::State {
 public:
  State(const Batch& batch, const PlanOptions& options, const Tensor* workspace)
      : batch_(batch),
        cache_(core::cache_of(batch)),
        layout_(cache_.layout()),
        members_(core::members_of(batch_)),
        options_(options),
        segments_(members_.size()),
        growths_(members_.size()),
        exact_(cache_.exact()),
        centring_(cache_.storage(), cache_.pager(), cache_.exact()),
        old_lengths_(members_.size()) {
    const auto lock = cache_.enter();
    const int64_t bytes = make_device_plan(batch, options)->workspace_bytes();
    if (workspace) check_workspace(*workspace, bytes);
    make_room();
    plan_ = make_device_plan(batch, options);  // making room may have moved or spilled a layer
    plan_->bind(workspace);
  }

  void advance() {
    const auto lock = cache_.enter();
    check_current("advance");
    for (size_t i = 0; i < members_.size(); ++i) {
      members_[i]->check_between_steps("advance");
      growths_[i] = {&tokens_of(i), tokens_of(i).length() + options_.queries};
      if (layout_.cohort_tokens && tokens_of(i).length() < core::kFrameTokens) {
        fail("advance: ", too_short_for_kv4(tokens_of(i).length()));
      }
      if (growths_[i].length <= options_.max_tokens) continue;
      fail("advance: a sequence holds ", tokens_of(i).length(),
           " tokens, and the plan's max_tokens is ", options_.max_tokens,
           ". Make a new plan with a greater one.");
    }
    check_tables_fit();
    complete_cohorts();
    cache_.reserver().prepare("advance", growths_);
    check_current("advance");
    cache_.reserver().commit(growths_);
    try {
      describe_step();
    } catch (...) {
      for (core::SequenceState* member : members_) cache_.abandon_step(member->contents());
      throw;
    }
    for (const core::Growth& growth : growths_) growth.tokens->mark_all_written();
    advanced_length_ = growths_[0].length;
    for (size_t i = 0; layout_.cohort_tokens && i < members_.size(); ++i) {
      old_lengths_[i] = growths_[i].length - options_.queries;
    }
  }

  void run(int64_t given_layer, const Tensor& q, const AttendOptions& options) {
    const auto lock = cache_.enter();
    const int layer = cache_.checked_layer("run", given_layer);
    const LayerLayout& layout = layout_.layers[layer];
    const Checks checks{"run", cache_.device().id()};
    check_current("run");
    check_arguments(checks, layout, q, options);
    for (int64_t i = 0; i < std::ssize(segments_); ++i) {
      segments_[i] = {.blocks = nullptr,
                      .end = options_.max_tokens,
                      .count = options_.queries,
                      .batch = i,
                      .first = 0};
    }
    core::AttendCall call(checks, q, options, segments_, layout.keys.dim, true);
    std::vector<int64_t> no_positions;
    call.set_window(layout_.layer_groups[layout.layer_group].window, layout_.sink_tokens,
                    no_positions);
    call.set_results(layout.values.dim);
    const LayerPlanes planes = cache_.storage().manager().planes(layer);
    call.job().keys = planes.keys;
    call.job().values = planes.values;
    call.job().precision = layout.precision;
    TransferJob store{planes.keys, planes.values};
    if (options.k) {
      store.k = as_rows(*options.k);
      store.v = as_rows(*options.v);
    }
    plan_->run(layer, options.k ? &store : nullptr, call.job(), is_in_step());
  }

 private:
  int layer_groups() const { return static_cast<int>(layout_.layer_groups.size()); }
  core::PagedTokens& tokens_of(size_t member) const { return members_[member]->contents().tokens; }

  // Whether the tables on the device are still the sequences' own, as far as a quick look tells.
  bool is_in_step() const {
    return advanced_length_ > 0 && !members_[0]->is_freed() &&
           tokens_of(0).reserved_length() == advanced_length_;
  }

  void make_room() {
    std::vector<int64_t> demand(layer_groups());
    for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
      for (size_t i = 0; i < members_.size(); ++i) {
        const int64_t lacking =
            most_blocks(layout_, layer_group, options_) - tokens_of(i).table(layer_group).size();
        demand[layer_group] += std::max<int64_t>(lacking, 0) + 1;  // the last block may be shared
      }
    }
    cache_.storage().make_room("plan", demand);
    make_room_for_copies();
  }

  // Forks share their copies at first, and each comes to have all its own.
  void make_room_for_copies() {
    core::ExactStore& exact = cache_.exact();
    std::map<const KVCacheManager*, int64_t> demand;  // Layers of one shape share their planes.
    for (const int layer : exact.layers()) {
      int64_t& copies = demand[&exact.manager(layer)];
      copies += most_copies(layout_, options_) * std::ssize(members_);
      exact.make_room("plan", layer, copies);
    }
  }

  // A graph stores kv4's new tokens with no centre. A cohort that the previous step filled is
  // stored again here, with its centre.
  void complete_cohorts() {
    for (size_t i = 0; i < members_.size(); ++i) {
      if (!old_lengths_[i]) continue;
      for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) {
        if (!layout_.layers[layer].is_centred()) continue;
        centring_.complete_cohort_late("advance", members_[i]->contents(), layer, *old_lengths_[i]);
      }
      old_lengths_[i].reset();
    }
  }

  void describe_step() {
    for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
      make_segments(layer_group);
      plan_->set_tables(layer_group, segments_);
      for (const int layer : layout_.layer_groups[layer_group].layers) describe_layer(layer);
    }
    check_current("advance");
    plan_->send();
    remember_frames();
    // This comes last, as all layers need their copies until the step has run.
    for (const int layer : cache_.exact().layers())
      exact_.note_attended(members_, layer, segments_);
  }

  void describe_layer(int layer) {
    const LayerLayout& layout = layout_.layers[layer];
    if (!layout.has_exact_copy && !layout.is_centred()) return;
    std::span<const Segment> of_copies;
    if (layout.has_exact_copy) {
      exact_.prepare_store("advance", members_, layer, segments_);
      for (core::SequenceState* member : members_) {
        cache_.exact().append(member->contents().exact, layer, options_.queries);
      }
      of_copies = exact_.list_copies(members_, layer, segments_, layout_.block_size);
    }
    bool has_new_frames = false;
    for (size_t i = 0; layout.is_centred() && i < members_.size(); ++i) {
      segments_[i].frame = tokens_of(i).frames()[layer];
      has_new_frames |=
          sent_frames_.empty() || sent_frames_[i][layer].data() != segments_[i].frame.data();
    }
    // If the step fails from here on, the device may have any of the frames.
    if (has_new_frames) sent_frames_.clear();
    plan_->set_layer(layer, segments_, of_copies, has_new_frames);
  }

  void remember_frames() {
    if (!layout_.cohort_tokens || !sent_frames_.empty()) return;
    std::vector<core::Frames> frames;
    for (size_t i = 0; i < members_.size(); ++i) frames.push_back(tokens_of(i).frames());
    sent_frames_ = std::move(frames);
  }

  void make_segments(int layer_group) {
    for (int64_t i = 0; i < std::ssize(members_); ++i) {
      const core::PagedTokens& tokens = tokens_of(i);
      segments_[i] = {.blocks = tokens.table(layer_group).data(),
                      .end = tokens.reserved_length() - tokens.gap(layer_group),
                      .count = options_.queries,
                      .batch = i,
                      .first = 0,
                      .gap_begin = tokens.gap_begin(),
                      .gap = tokens.gap(layer_group)};
    }
  }

  void check_workspace(const Tensor& workspace, int64_t bytes) const {
    const Checks checks{"plan", cache_.device().id()};
    checks.resident("workspace", workspace);
    checks.writable("workspace", workspace);
    const bool is_contiguous = workspace.ndim == 1 && workspace.strides[0] == 1;
    if (is_contiguous && row_major_bytes(workspace) >= bytes) return;
    fail("plan: workspace has shape ", shape_text(workspace), " and type ", workspace.dtype.name(),
         ", but must be 1-D and contiguous, with at least ", bytes, " bytes.");
  }

  void check_current(const char* operation) const {
    if (plan_->is_current()) return;
    fail(operation, ": the cache's memory has moved since the plan was made. Make a new plan, and",
         " capture it again. cache.reserve, before planning, leaves room for other sequences.");
  }

  // A checkpoint can keep more blocks than the window does.
  void check_tables_fit() const {
    for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
      for (size_t i = 0; i < growths_.size(); ++i) {
        const auto [tokens, length] = growths_[i];
        const int64_t blocks =
            ceil_div(length, layout_.block_size) - tokens->gap_blocks_at(layer_group, length);
        if (blocks <= most_blocks(layout_, layer_group, options_)) continue;
        fail("advance: sequence ", i, " holds more than its window. Step it without the plan.");
      }
    }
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
    const auto check_shape = [&](const char* name, const Tensor& tensor, int64_t heads,
                                 int64_t dim) {
      checks.floats(name, tensor);
      checks.same_shape(name, tensor,
                        {nullptr, kFloat32, {std::ssize(members_), options_.queries, heads, dim}});
    };
    check_shape("q", q, options_.query_heads, layout.keys.dim);
    if (options.k) {
      check_shape("k", *options.k, layout.keys.heads, layout.keys.dim);
      check_shape("v", *options.v, layout.values.heads, layout.values.dim);
    }
    checks.resident("out", *options.out);
    check_in_place(checks, "q", q, options);
    for (const core::TensorOption& option : core::kTensorOptions) {
      const Tensor* const tensor = options.*option.member;
      if (tensor && option.member != &AttendOptions::out)
        check_in_place(checks, option.name, *tensor, options);
    }
  }

  const Batch batch_;  // keeps the cache and the members alive
  core::CacheState& cache_;
  const Layout& layout_;
  const core::Sequences members_;
  const PlanOptions options_;
  std::vector<Segment> segments_;
  std::vector<core::Growth> growths_;
  core::ExactStep exact_;
  core::CentringStep centring_;
  // With kv4, each sequence's length before the latest step, until its cohort has been seen to.
  std::vector<std::optional<int64_t>> old_lengths_;
  // These keep the frames that the device has alive, so that equal addresses mean equal frames.
  std::vector<core::Frames> sent_frames_;
  std::unique_ptr<DevicePlan> plan_;
  int64_t advanced_length_ = 0;  // of the first sequence, after the latest `advance`
};

std::optional<std::string> Plan::unsupported(const Batch& batch, const PlanOptions& options) {
  const auto lock = core::cache_of(batch).enter();
  std::string reason;
  if (try_device_plan(batch, options, reason)) return std::nullopt;
  return reason;
}

int64_t Plan::workspace_bytes(const Batch& batch, const PlanOptions& options) {
  const auto lock = core::cache_of(batch).enter();
  return make_device_plan(batch, options)->workspace_bytes();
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
