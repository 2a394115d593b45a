// The one place where Python's keywords become AttendOptions.
#include "bindings/attend_arguments.h"

#include <nanobind/stl/string_view.h>

#include "base/message.h"
#include "cache/sparse/sparse_override.h"

namespace kvx::python {

AttendArguments::AttendArguments(Call& call, const nb::kwargs& keywords,
                                 const std::optional<SparseOptions>& cache_sparse) {
  AttendOptions& options = owned_.options;
  for (const auto [keyword, value] : keywords) {
    const auto name = nb::cast<std::string_view>(keyword);
    if (name == "causal") {
      options.causal = call.flag("causal", value);
    } else if (name == "return_lse") {
      options.return_lse = call.flag("return_lse", value);
    } else if (name == "importance") {
      options.importance = call.flag("importance", value);
    } else if (value.is_none()) {
      // A flag refuses None, but for any other option it means the default.
    } else if (const core::TensorOption* const option = core::find_tensor_option(name)) {
      set_tensor(call, *option, value);
    } else if (name == "scale") {
      options.scale = call.number("scale", value);
    } else if (name == "softcap") {
      options.softcap = call.number("softcap", value);
    } else if (name == "sparse" && value.is(nb::handle(Py_False))) {
      options.dense = true;
    } else if (name == "sparse") {
      const auto sparse = nb::cast<SparseOptions>(value);
      options.sparse = core::checked_override(call.operation(), sparse, cache_sparse);
    } else {
      fail<TypeError>(call.operation(), ": there is no option named ", name, ".");
    }
  }
}

void AttendArguments::set_tensor(Call& call, const core::TensorOption& option, nb::handle value) {
  if (option.role == core::TensorRole::kHostIndices) {
    owned_.set(option, call.host_indices(option.name, value));
  } else {
    owned_.set(option, call.tensor(option.name, value));
  }
}

nb::tuple to_python(Attention result) {
  return nb::make_tuple(Array{std::move(result.out)}, to_python(std::move(result.lse)));
}

}  // namespace kvx::python
