// Batches, and their plans.
#include "cache/private_api.h"
#include "capi/attend_arguments.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

Counts counts_of(const Call& call, const int64_t* counts, int64_t size) {
  const std::span entries = call.list("counts", counts, size);
  if (!counts) return std::nullopt;
  return entries;
}

// Cuts `indices` into one list for each sequence.
std::vector<std::vector<int64_t>> lists_of(const Call& call, const int64_t* indices,
                                           const int64_t* counts, int64_t size) {
  std::vector<std::vector<int64_t>> lists;
  for (const int64_t count : call.list("counts", counts, size)) {
    const std::span entries = call.list("indices", indices, count);
    lists.emplace_back(entries.begin(), entries.end());
    indices += count;
  }
  return lists;
}

PlanOptions plan_options(const Call& call, const kvx_plan_options* given) {
  const kvx_plan_options fields = call.options("options", given, kvx_plan_defaults(0, 0));
  return {.query_heads = fields.query_heads,
          .max_tokens = fields.max_tokens,
          .queries = fields.queries};
}

}  // namespace

kvx_status kvx_batch_create(kvx_cache* cache, kvx_sequence* const* sequences, int64_t size,
                            kvx_batch** batch) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(batch, [&] {
      std::vector<Sequence> members;
      for (kvx_sequence* member : call.list("sequences", sequences, size)) {
        members.push_back(*call.object(member));
      }
      return call.object(cache)->batch(std::move(members));
    });
  });
}

kvx_status kvx_batch_free(kvx_batch* batch) {
  return Call::run(__func__, [&](const Call& call) { call.release(batch); });
}

kvx_status kvx_batch_append(kvx_batch* batch, int64_t layer, const DLTensor* k, const DLTensor* v,
                            const int64_t* counts, int64_t size) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(batch)->append(layer, call.tensor("k", k), call.tensor("v", v),
                               counts_of(call, counts, size));
  });
}

kvx_status kvx_batch_attend(kvx_batch* batch, int64_t layer, const DLTensor* q, const DLTensor* out,
                            const kvx_attend_options* options, const int64_t* counts,
                            int64_t size) {
  return Call::run(__func__, [&](const Call& call) {
    const auto target = call.object(batch);
    const AttendArguments arguments(call, q, out, options, core::layout_of(*target).sparse);
    target->attend(layer, arguments.queries(), arguments.options(), counts_of(call, counts, size));
  });
}

kvx_status kvx_batch_reorder(kvx_batch* batch, const int64_t* indices, int64_t size) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(batch)->reorder(call.list("indices", indices, size));
  });
}

kvx_status kvx_batch_accept(kvx_batch* batch, const int64_t* drafted, const int64_t* indices,
                            const int64_t* counts, int64_t size) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(batch)->accept(call.list("drafted", drafted, size),
                               lists_of(call, indices, counts, size));
  });
}

kvx_status kvx_batch_keep(kvx_batch* batch, const int64_t* indices, const int64_t* counts,
                          int64_t size) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(batch)->keep(lists_of(call, indices, counts, size));
  });
}

kvx_status kvx_plan_workspace_bytes(kvx_batch* batch, const kvx_plan_options* options,
                                    int64_t* bytes) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("bytes", bytes) =
        Plan::workspace_bytes(*call.object(batch), plan_options(call, options));
  });
}

kvx_status kvx_plan_create(kvx_batch* batch, const kvx_plan_options* options,
                           const DLTensor* workspace, kvx_plan** plan) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(plan, [&] {
      const auto memory = call.optional_tensor("workspace", workspace);
      return Plan(*call.object(batch), plan_options(call, options), core::pointer_or_null(memory));
    });
  });
}

kvx_status kvx_plan_free(kvx_plan* plan) {
  return Call::run(__func__, [&](const Call& call) { call.release(plan); });
}

kvx_status kvx_plan_advance(kvx_plan* plan) {
  return Call::run(__func__, [&](const Call& call) { call.object(plan)->advance(); });
}

kvx_status kvx_plan_run(kvx_plan* plan, int64_t layer, const DLTensor* q, const DLTensor* out,
                        const kvx_attend_options* options) {
  return Call::run(__func__, [&](const Call& call) {
    const AttendArguments arguments(call, q, out, options);
    call.object(plan)->run(layer, arguments.queries(), arguments.options());
  });
}
