# The stand-in for NVIDIA's driver. It needs x86-64 with AVX2, and only cuda.h of the toolkit.
cmake_minimum_required(VERSION 3.25)
project(kvx_cuda_emulator LANGUAGES CXX)

get_filename_component(root ../../../.. ABSOLUTE)
include(${root}/cmake/cuda_headers.cmake)
add_library(cuda SHARED driver.cpp kernels.cpp memory.cpp streams.cpp ../fibers.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
target_compile_features(cuda PRIVATE cxx_std_20)
target_include_directories(cuda PRIVATE ${root}/src ${root}/src/cpp)
target_include_directories(cuda SYSTEM PRIVATE "${KVX_CUDA_INCLUDE_DIR}")
target_compile_options(cuda PRIVATE -O1 -Wall -Wextra -Werror -Wno-missing-field-initializers
  -fno-semantic-interposition)
target_link_options(cuda PRIVATE LINKER:-Bsymbolic)
# A GPU faults on a misaligned access.
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS
  "-O2;-mavx2;-mfma;-mf16c;-ffp-contract=off;-fno-strict-aliasing;-Wno-maybe-uninitialized;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
