#include "bindings/attend_arguments.h"

#include "cache/sparse/sparse_override.h"

namespace kvx::python {

std::vector<Keyword> attend_keywords() {
  const AttendOptions defaults;
  std::vector<Keyword> keywords;
  for (const auto& option : kFlagOptions) {
    keywords.push_back({option.name, nb::bool_(defaults.*option.member)});
  }
  for (const auto& option : kNumberOptions) keywords.push_back({option.name, nb::none()});
  keywords.push_back({"sparse", nb::none()});
  for (const auto& option : core::kTensorOptions) keywords.push_back({option.name, nb::none()});
  return keywords;
}

AttendArguments::AttendArguments(Call& call, const AttendValues& values,
                                 const std::optional<SparseOptions>& cache_sparse, Memory inputs) {
  size_t taken = 0;
  const auto next_value = [&] { return values[taken++]; };

  AttendOptions options;
  for (const auto& option : kFlagOptions) {
    options.*option.member = call.flag(option.name, next_value());
  }
  for (const auto& option : kNumberOptions) {
    options.*option.member = call.optional_number(option.name, next_value());
  }

  const nb::handle sparse = next_value();
  if (sparse.is(nb::handle(Py_False))) {
    options.dense = true;
  } else if (!sparse.is_none()) {
    const auto of_call = nb::cast<SparseOptions>(sparse);
    options.sparse = core::checked_override(call.operation(), of_call, cache_sparse);
  }

  if (options.importance) call.forbid_retry();
  owned_.options = options;
  for (const auto& option : core::kTensorOptions) set_tensor(call, option, next_value(), inputs);
}

void AttendArguments::set_tensor(Call& call, const core::TensorOption& option, nb::handle value,
                                 Memory inputs) {
  if (value.is_none()) return;
  if (option.role == core::TensorRole::kHostIndices) {
    owned_.set(option, call.host_indices(option.name, value));
  } else {
    const Memory memory = option.role == core::TensorRole::kResult ? Memory::kOwn : inputs;
    owned_.set(option, call.tensor(option.name, value, memory));
  }
}

nb::tuple to_python(Attention result) {
  return nb::make_tuple(Array{std::move(result.out)}, to_python(std::move(result.lse)));
}

}  // namespace kvx::python
