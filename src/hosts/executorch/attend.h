#pragma once

#include "call.h"

namespace kvx::executorch_host {

// Stores the call's new tokens, if it has any, and attends on ExecuTorch's threads. Throws
// std::invalid_argument if the call is beyond kvx's limits.
void attend(const Call& call);

}  // namespace kvx::executorch_host
