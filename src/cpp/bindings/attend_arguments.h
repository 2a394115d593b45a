#pragma once

#include <optional>
#include <string_view>

#include "bindings/call.h"
#include "cache/attend/tensor_options.h"
#include "kvx/cache.h"

namespace kvx::python {

// The options of any call that attends, from keywords that are named as in `Sequence.attend`.
// An option that is left out keeps its default.
class AttendArguments {
 public:
  // `cache_sparse` is what the cache was built with, if there is a cache.
  AttendArguments(Call& call, const nb::kwargs& keywords,
                  const std::optional<SparseOptions>& cache_sparse = {});

  const AttendOptions& options() const { return owned_.options; }

 private:
  void set_tensor(Call& call, const core::TensorOption& option, nb::handle value);

  core::OwnedAttendOptions owned_;
};

// Returns the pair of the output and the log-sum-exp, which may be None.
nb::tuple to_python(Attention result);

}  // namespace kvx::python
