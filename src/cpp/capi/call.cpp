#include "capi/call.h"

#include <cstdio>
#include <new>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/dlpack_export.h"
#include "capi/host.h"

namespace kvx::capi {
namespace {

constexpr size_t kMostStructBytes = 4096;

// Fixed, so that reporting a lack of memory takes none.
thread_local char last_error[2048];

kvx_status report(kvx_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

}  // namespace

kvx_status Call::run(const char* function, void (*invoke)(const void*, const Call&),
                     const void* body) noexcept {
  try {
    const ScopedThreadHost threads(supplied_threads());
    invoke(body, Call(function));
    return KVX_OK;
  } catch (const TypeError& error) {
    return report(KVX_ERROR_TYPE, error.what());
  } catch (const std::invalid_argument& error) {
    return report(KVX_ERROR_VALUE, error.what());
  } catch (const std::out_of_range& error) {
    return report(KVX_ERROR_INDEX, error.what());
  } catch (const CacheFullError& error) {
    return report(KVX_ERROR_CACHE_FULL, error.what());
  } catch (const SnapshotError& error) {
    return report(KVX_ERROR_SNAPSHOT, error.what());
  } catch (const DeviceError& error) {
    return report(KVX_ERROR_DEVICE, error.what());
  } catch (const std::bad_alloc&) {
    return report(KVX_ERROR_OUT_OF_MEMORY,
                  "the system has no memory left. Free some, and try again.");
  } catch (const std::exception& error) {
    return report(KVX_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(KVX_ERROR_INTERNAL, "an unknown exception was thrown.");
  }
}

void Call::refuse_null(const char* name) const {
  fail(function_, ": ", name, " is null, but is required.");
}

void Call::check_count(const char* name, int64_t count, const void* items) const {
  if (count < 0 || count > kMaxTokens) {
    fail(function_, ": ", name, " is said to have ", count, " entries, but must have from 0 to ",
         kMaxTokens, ".");
  }
  if (count > 0 && !items)
    fail(function_, ": ", name, " is null, but is said to have ", count, " entries.");
}

void Call::check_size(const char* name, size_t size, size_t known) const {
  if (size >= known && size <= kMostStructBytes) return;
  fail(function_, ": the size field of ", name, " is ", size, " but must be the struct's sizeof, ",
       known, ".");
}

void Call::check_rest_is_zero(const char* name, std::span<const char> rest) const {
  if (std::ranges::count(rest, 0) == std::ssize(rest)) return;
  fail(function_, ": ", name, " sets a field that kvx ", kvx_version(),
       " does not know. Link a later one.");
}

Tensor Call::tensor(const char* name, const DLTensor* given) const {
  if (required(name, given).ndim > 0 && !given->shape)
    fail(function_, ": the shape of ", name, " is null.");
  return Tensor(*given);
}

SparseOptions Call::sparse(const kvx_sparse_options* given) const {
  const kvx_sparse_options own = options("sparse", given);
  const auto within = [&](const char* name, int64_t value, int64_t most) {
    check_within(function_, name, value, 0, most);
    return value;
  };
  return {static_cast<Anchor>(within("anchor", own.anchor, KVX_ANCHOR_DYNAMIC)),
          own.anchor_samples,
          {static_cast<Retrieval>(within("retrieval", own.retrieval, KVX_RETRIEVAL_QUERY_HEAD)),
           own.pick_tokens, own.init_tokens, own.local_tokens, own.layer_step, own.token_step,
           own.layer_offset}};
}

void Call::lend_all(std::initializer_list<kvx_tensor**> results,
                    std::span<const std::optional<Tensor>> tensors) {
  try {
    for (size_t i = 0; i < results.size(); ++i) {
      if (tensors[i]) *results.begin()[i] = export_managed<kvx_tensor>(*tensors[i], false);
    }
  } catch (...) {
    for (kvx_tensor** result : results) kvx_tensor_free(std::exchange(*result, nullptr));
    throw;
  }
}

AttendArguments::AttendArguments(const Call& call, const DLTensor* q, const DLTensor* out,
                                 const kvx_attend_options* given,
                                 const std::optional<SparseOptions>& cached)
    : queries(call.tensor("q", q)), out_(call.tensor("out", out)) {
  const kvx_attend_options own = given ? call.options("options", given) : kvx_attend_defaults();
  const auto hold = [&](std::optional<Tensor>& place, const char* name, const DLTensor* tensor) {
    return tensor ? &place.emplace(call.tensor(name, tensor)) : nullptr;
  };
  options = {.k = hold(k_, "k", own.k),
             .v = hold(v_, "v", own.v),
             .causal = own.causal != 0,
             .scale = own.scale ? std::optional(*own.scale) : std::nullopt,
             .mask = hold(mask_, "mask", own.mask),
             .positions = hold(positions_, "positions", own.positions),
             .softcap = own.softcap != 0 ? std::optional(own.softcap) : std::nullopt,
             .sink_logits = hold(sink_logits_, "sink_logits", own.sink_logits),
             .out = &*out_,
             .dense = own.dense != 0,
             .blocks = hold(blocks_, "blocks", own.blocks),
             .importance = own.importance != 0,
             .lse = hold(lse_, "lse", own.lse)};
  if (!own.sparse) return;
  const SparseOptions sparse = call.sparse(own.sparse);
  if (cached &&
      (sparse.anchor != cached->anchor || sparse.anchor_samples != cached->anchor_samples)) {
    fail(call.function(),
         ": sparse has another anchor, or anchor_samples, than the cache was built with.",
         " Change only the other fields.");
  }
  options.sparse = sparse.rule;
}

void AttendArguments::move_to_host() {
  queries = to_host_if_shared(queries);
  for (std::optional<Tensor>* tensor : {&out_, &mask_, &positions_, &sink_logits_, &lse_}) {
    if (*tensor) **tensor = to_host_if_shared(**tensor);
  }
}

}  // namespace kvx::capi

const char* kvx_version() { return KVX_VERSION; }

const char* kvx_last_error() { return kvx::capi::last_error; }

void kvx_tensor_free(kvx_tensor* tensor) {
  if (tensor) tensor->deleter(tensor);
}
