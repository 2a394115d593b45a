#include "cache/attend/step_target.h"

#include "backend/limits.h"
#include "base/message.h"

namespace kvx::core {

void check_counts(const char* operation, std::span<const int64_t> counts, size_t sequences) {
  if (counts.size() != sequences) {
    fail(operation, ": counts has ", counts.size(), " entries but the batch has ", sequences,
         " sequences. Give one for each; 0 skips a sequence.");
  }
  for (const int64_t count : counts) {
    if (count < 0 || count > kMaxTokens) {
      fail(operation, ": counts holds ", count, " but must be from 0 to ", kMaxTokens, ".");
    }
  }
}

void check_queries(const Checks& checks, const Layout& layout, int layer, const StepTarget& target,
                   const Tensor& q) {
  const RowLayout& keys = layout.layers[layer].keys;
  checks.floats("q", q);
  checks.token_shape("q", q, layer, target.batch_axis(), keys.heads, keys.dim, true);
}

void check_keys_and_values(const Checks& checks, const Layout& layout, int layer,
                           const StepTarget& target, const Tensor& k, const Tensor& v) {
  const RowLayout& keys = layout.layers[layer].keys;
  const RowLayout& values = layout.layers[layer].values;
  const std::optional<int64_t> batch_axis = target.batch_axis();
  checks.floats("k", k);
  checks.floats("v", v);
  checks.token_shape("k", k, layer, batch_axis, keys.heads, keys.dim);
  checks.token_shape("v", v, layer, batch_axis, values.heads, values.dim);
  if (count_tokens(k) != count_tokens(v)) {
    fail(checks.operation, ": k has ", count_tokens(k), " tokens but v has ", count_tokens(v),
         ". They must be the same tokens.");
  }
}

void check_attend_tensors(const Checks& checks, const Layout& layout, int layer,
                          const StepTarget& target, const Tensor& q, const AttendOptions& options) {
  check_queries(checks, layout, layer, target, q);
  if (!options.k && !options.v) return;
  if (!options.k || !options.v) {
    fail("attend: ", options.k ? "k" : "v", " is given alone. Pass both k and v, or neither.");
  }
  check_keys_and_values(checks, layout, layer, target, *options.k, *options.v);
  if (target.counts && count_tokens(*options.k) != count_tokens(q)) {
    fail("attend: q has ", count_tokens(q), " tokens but k has ", count_tokens(*options.k),
         ", and counts describes both. Call append first, with its own counts.");
  }
}

}  // namespace kvx::core
