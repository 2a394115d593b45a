#include "capi/call.h"

#include <cstdio>
#include <new>
#include <utility>

#include "backend/current_stream.h"
#include "backend/devices.h"
#include "backend/limits.h"
#include "base/dlpack_export.h"
#include "cache/sparse/sparse_override.h"
#include "capi/host.h"

namespace kvx::capi {
namespace {

// The buffer has a fixed size, so that reporting a lack of memory takes none.
thread_local char last_error[2048];
thread_local int64_t last_needed_bytes = -1;
thread_local int64_t last_available_bytes = -1;

kvx_status report(kvx_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  last_needed_bytes = -1;
  last_available_bytes = -1;
  return status;
}

kvx_status report_shortage(const CacheFullError& error) {
  const kvx_status status = report(KVX_ERROR_CACHE_FULL, error.what());
  last_needed_bytes = error.needed_bytes.value_or(-1);
  last_available_bytes = error.available_bytes.value_or(-1);
  return status;
}

}  // namespace

kvx_status Call::run_erased(const char* function, void (*invoke)(const void*, const Call&),
                            const void* body) noexcept {
  try {
    const ScopedThreadHost threads(supplied_threads());
    NoWait request{supplied_commands()};
    const ScopedNoWait waiting(request.host ? &request : current_no_wait());
    in_chosen_streams([&] { invoke(body, Call(function)); });
    return KVX_OK;
  } catch (const TypeError& error) {
    return report(KVX_ERROR_TYPE, error.what());
  } catch (const std::invalid_argument& error) {
    return report(KVX_ERROR_VALUE, error.what());
  } catch (const std::out_of_range& error) {
    return report(KVX_ERROR_INDEX, error.what());
  } catch (const CacheFullError& error) {
    return report_shortage(error);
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
  if (count > 0 && !items) {
    fail(function_, ": ", name, " is null, but is said to have ", count, " entries.");
  }
}

void Call::refuse_size(const char* name, size_t size, size_t latest_size) const {
  fail(function_, ": the size field of ", name, " is ", size, " but must be the struct's sizeof, ",
       latest_size, ".");
}

void Call::refuse_unknown_field(const char* name) const {
  fail(function_, ": ", name, " sets a field that kvx ", kvx_version(),
       " does not know. Link a later one.");
}

Tensor Call::tensor(const char* name, const DLTensor* given) const {
  if (!given) refuse_null(name);
  if (given->ndim > 0 && !given->shape) fail(function_, ": the shape of ", name, " is null.");
  return Tensor(*given);
}

std::optional<Tensor> Call::optional_tensor(const char* name, const DLTensor* given) const {
  if (!given) return std::nullopt;
  return tensor(name, given);
}

SparseOptions Call::sparse(const kvx_sparse_options* given) const {
  const kvx_sparse_options fields = options("sparse", given, kvx_sparse_defaults());
  check_within(function_, "anchor", fields.anchor, 0, std::ssize(core::kAnchorNames) - 1);
  check_within(function_, "retrieval", fields.retrieval, 0, std::ssize(core::kRetrievalNames) - 1);
  const bool is_sketch = fields.anchor == KVX_ANCHOR_SKETCH;
  if (!is_sketch && fields.threshold != 0) {
    fail(function_, ": threshold is ", fields.threshold,
         ", but only KVX_ANCHOR_SKETCH has one. Leave it 0.");
  }
  return {.anchor = static_cast<Anchor>(fields.anchor),
          .anchor_samples = fields.anchor_samples,
          .rule = {.retrieval = static_cast<Retrieval>(fields.retrieval),
                   .pick_tokens = fields.pick_tokens,
                   .init_tokens = fields.init_tokens,
                   .local_tokens = fields.local_tokens,
                   .layer_step = fields.layer_step,
                   .token_step = fields.token_step,
                   .layer_offset = fields.layer_offset,
                   .threshold = is_sketch ? fields.threshold : KVX_DEFAULT_THRESHOLD_}};
}

void Call::return_tensor_list(std::span<kvx_tensor*> results, std::span<const Tensor> tensors) {
  std::ranges::fill(results, nullptr);
  std::vector<kvx_tensor**> places;
  std::vector<std::optional<Tensor>> given;
  for (size_t i = 0; i < std::min(results.size(), tensors.size()); ++i) {
    places.push_back(&results[i]);
    given.emplace_back(tensors[i]);
  }
  export_tensors(places, given);
}

void Call::export_tensors(std::span<kvx_tensor** const> results,
                          std::span<const std::optional<Tensor>> tensors) {
  try {
    for (size_t i = 0; i < results.size(); ++i) {
      if (tensors[i]) *results[i] = export_managed<kvx_tensor>(*tensors[i], /*copied=*/false);
    }
  } catch (...) {
    for (kvx_tensor** result : results) kvx_tensor_free(std::exchange(*result, nullptr));
    throw;
  }
}

}  // namespace kvx::capi

const char* kvx_version() { return KVX_VERSION; }

const char* kvx_last_error() { return kvx::capi::last_error; }

int64_t kvx_last_needed_bytes() { return kvx::capi::last_needed_bytes; }

int64_t kvx_last_available_bytes() { return kvx::capi::last_available_bytes; }

void kvx_tensor_free(kvx_tensor* tensor) {
  if (tensor) tensor->deleter(tensor);
}
