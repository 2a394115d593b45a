// The one way from Python's keywords to AttendOptions, for every call that attends.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "bindings/call.h"
#include "cache/attend/tensor_options.h"
#include "kvx/cache.h"

namespace kvx::python {

template <class Value>
struct NamedOption {
  const char* name;
  Value AttendOptions::* member;
};

inline constexpr NamedOption<bool> kFlagOptions[] = {
    {"causal", &AttendOptions::causal},
    {"return_lse", &AttendOptions::return_lse},
    {"importance", &AttendOptions::importance},
};

inline constexpr NamedOption<std::optional<double>> kNumberOptions[] = {
    {"scale", &AttendOptions::scale},
    {"softcap", &AttendOptions::softcap},
    {"alibi", &AttendOptions::alibi},
};

// The keywords are those of kFlagOptions and kNumberOptions, `sparse`, and those of kTensorOptions.
inline constexpr size_t kAttendKeywordCount =
    std::size(kFlagOptions) + std::size(kNumberOptions) + 1 + std::size(core::kTensorOptions);

struct Keyword {
  const char* name;
  nb::object default_value;
};

// Lists the keywords in that order.
std::vector<Keyword> attend_keywords();
// What one call has for each of them.
using AttendValues = std::array<nb::handle, kAttendKeywordCount>;

// Checks and converts a call's values.
class AttendArguments {
 public:
  // `cache_sparse` is what the cache was built with, if there is a cache. `inputs` is for the
  // tensors that the call only reads.
  AttendArguments(Call& call, const AttendValues& values,
                  const std::optional<SparseOptions>& cache_sparse = {},
                  Memory inputs = Memory::kAny);

  const AttendOptions& options() const { return owned_.options; }

 private:
  void set_tensor(Call& call, const core::TensorOption& option, nb::handle value, Memory inputs);

  core::OwnedAttendOptions owned_;
};

// This repeats a parameter's type once for each index of a pack.
template <size_t Index>
using KeywordValue = nb::handle;

// Binds a function whose Python arguments are `Leading`, which `annotations` describe, and then all
// of attend's keywords. nb::kwargs would be simpler, but its dict makes a small call a tenth
// slower.
template <class Scope, class Result, class... Leading, class... Annotations>
void define_attending(Scope& scope, const char* name,
                      Result (*function)(const AttendValues&, Leading...),
                      const Annotations&... annotations) {
  const std::vector<Keyword> keywords = attend_keywords();
  const auto annotate = [&](size_t index) {
    return nb::arg(keywords[index].name).none() = keywords[index].default_value;
  };
  const auto bind = [&]<size_t... Index>(std::index_sequence<Index...>) {
    const auto gather = [function](Leading... leading, KeywordValue<Index>... values) {
      return function({values...}, leading...);
    };
    scope.def(name, gather, annotations..., annotate(Index)...);
  };
  bind(std::make_index_sequence<kAttendKeywordCount>());
}

// Returns the pair of the output and the log-sum-exp, which may be None.
nb::tuple to_python(Attention result);

}  // namespace kvx::python
