// The one list of the tensors among attend's options. Whatever must visit them all goes through it.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "kvx/kvx.h"
#include "kvx/options.h"

namespace kvx::core {

enum class TensorRole {
  kNewTokens,    // stored before the attention runs
  kInput,        // read by the attention kernels
  kHostIndices,  // read by the host, before any kernel
  kResult,       // written by the attention kernels
};

struct TensorOption {
  const char* name;  // as users and error messages call it
  const Tensor* AttendOptions::* member;
  TensorRole role;
  const DLTensor* kvx_attend_options::* c_field;  // null if C takes the tensor as an argument
};

inline constexpr TensorOption kTensorOptions[] = {
    {"k", &AttendOptions::k, TensorRole::kNewTokens, &kvx_attend_options::k},
    {"v", &AttendOptions::v, TensorRole::kNewTokens, &kvx_attend_options::v},
    {"mask", &AttendOptions::mask, TensorRole::kInput, &kvx_attend_options::mask},
    {"positions", &AttendOptions::positions, TensorRole::kHostIndices,
     &kvx_attend_options::positions},
    {"sink_logits", &AttendOptions::sink_logits, TensorRole::kInput,
     &kvx_attend_options::sink_logits},
    {"out", &AttendOptions::out, TensorRole::kResult, nullptr},
    {"blocks", &AttendOptions::blocks, TensorRole::kHostIndices, &kvx_attend_options::blocks},
    {"lse", &AttendOptions::lse, TensorRole::kResult, &kvx_attend_options::lse},
};

// Returns null if no tensor among the options has that name.
constexpr const TensorOption* find_tensor_option(std::string_view name) {
  for (const TensorOption& option : kTensorOptions) {
    if (name == option.name) return &option;
  }
  return nullptr;
}

// Gives an optional tensor the form that options structs take it in.
inline const Tensor* pointer_or_null(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

// Options together with the tensors that they point to.
class OwnedAttendOptions {
 public:
  OwnedAttendOptions() = default;
  OwnedAttendOptions(const OwnedAttendOptions&) = delete;
  OwnedAttendOptions& operator=(const OwnedAttendOptions&) = delete;

  // Keeps the tensor, and points the option at it. `option` is an entry of kTensorOptions.
  void set(const TensorOption& option, Tensor tensor) {
    options.*option.member = &tensors_[&option - kTensorOptions].emplace(std::move(tensor));
  }

  // Takes over all of a caller's options, with a copy of each tensor's description.
  void copy_from(const AttendOptions& given) {
    options = given;
    for (const TensorOption& option : kTensorOptions) {
      if (const Tensor* const tensor = given.*option.member) set(option, *tensor);
    }
  }

  AttendOptions options;

 private:
  std::array<std::optional<Tensor>, std::size(kTensorOptions)> tensors_;
};

}  // namespace kvx::core
