// What the plug-in tells the user, on the standard error, and `kvx run`, in the file that
// KVX_GGML_REPORT names. That file gets a word on a line for the first event of each kind.
#pragma once

#include <cstdint>

#include "hosts/ggml/graph.h"

namespace kvx::ggml {

// Whether the environment variable is set to anything but "" or "0".
bool is_switched_on(const char* variable);

void report_active(const char* release) noexcept;
// `release` is null if it is not known.
void report_refusal(const char* release, const char* reason) noexcept;
void report_graph(const Outcome& outcome) noexcept;

int64_t served_nodes();

}  // namespace kvx::ggml
