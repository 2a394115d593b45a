// Puts kvx between ggml's CPU device and the back ends that it makes. The device stays the CPU, so
// llama.cpp places its layers, and chooses flash attention, just as it does without kvx.
#pragma once

#include "hosts/ggml/abi.h"

namespace kvx::ggml {

// Hooks the device, if its release is admitted and passes the probes. Otherwise, it changes nothing
// and says why, once. It runs no graph, so it may be called before main.
bool hook(const Api& api, Device* cpu) noexcept;

// Hooks the device, and checks kvx against it now rather than at its first back end. Returns
// whether kvx will serve the back ends that are made from now on.
bool hook_and_check(const Api& api, Device* cpu) noexcept;

}  // namespace kvx::ggml
