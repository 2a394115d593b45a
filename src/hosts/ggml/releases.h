// The ggml releases that the plug-in has been tested with. CONTRIBUTING.md says how to add one.
#pragma once

#include <string_view>

namespace kvx::ggml {

// Each is what ggml_version() returns. The tests get the release from where its comment says:
// "conda-forge PACKAGE", "PyPI PACKAGE" or, for any other words, the folder in KVX_TEST_GGML.
inline constexpr std::string_view kKnownReleases[] = {
    "0.9.4",   // conda-forge llama.cpp=7423=cpu*
    "0.9.5",   // conda-forge llama.cpp=7880=cpu*
    "0.9.7",   // conda-forge llama.cpp=8224=cpu*
    "0.9.8",   // PyPI llama-cpp-python==0.3.19
    "0.9.11",  // PyPI llama-cpp-python==0.3.20
    "0.10.0",  // PyPI llama-cpp-python==0.3.21
    "0.10.2",  // PyPI llama-cpp-python==0.3.22
    "0.11.1",  // PyPI llama-cpp-python==0.3.23
    "0.12.0",  // conda-forge llama.cpp=9222=cpu*
    "0.13.1",  // PyPI llama-cpp-python==0.3.28
    "0.15.1",  // PyPI llama-cpp-python==0.3.30
    "0.15.2",  // PyPI llama-cpp-python==0.3.31
    "0.15.3",  // PyPI llama-cpp-python==0.3.33
    "0.16.0",  // PyPI llama-cpp-python==0.3.34
    "0.20.0",  // PyPI llama-cpp-python==0.3.35
    "0.25.3",  // PyPI llama-cpp-python==0.3.36
    "0.27.0",  // libggml0 0.27.0-1 of Debian unstable
    "1.0.0",   // PyPI llama-cpp-python==0.3.38
};

}  // namespace kvx::ggml
