// The one list of the tensors among attend's options. Whatever must visit them all goes through it.
#pragma once

#include <array>
#include <optional>
#include <utility>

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
};

inline constexpr TensorOption kTensorOptions[] = {
    {"k", &AttendOptions::k, TensorRole::kNewTokens},
    {"v", &AttendOptions::v, TensorRole::kNewTokens},
    {"mask", &AttendOptions::mask, TensorRole::kInput},
    {"positions", &AttendOptions::positions, TensorRole::kHostIndices},
    {"sink_logits", &AttendOptions::sink_logits, TensorRole::kInput},
    {"out", &AttendOptions::out, TensorRole::kResult},
    {"blocks", &AttendOptions::blocks, TensorRole::kHostIndices},
    {"lse", &AttendOptions::lse, TensorRole::kResult},
};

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
