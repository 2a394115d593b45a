// The ggml releases that the plug-in has been tested with. CONTRIBUTING.md says how to add one.
#pragma once

#include <string_view>

namespace kvx::ggml {

// Each is what ggml_version() returns. The tests read the comment, and get the release from there.
inline constexpr std::string_view kKnownReleases[] = {
    "0.9.5",   // conda-forge llama.cpp=7880
    "0.12.0",  // conda-forge llama.cpp=9222
    "1.0.0",   // PyPI llama-cpp-python==0.3.38
};

}  // namespace kvx::ggml
