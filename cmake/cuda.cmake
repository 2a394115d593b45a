# Adds the CUDA back end to kvx's objects. nvcc compiles only the kernels, into a fat binary that the
# library embeds. The host code is plain C++ that loads the driver at run time.

if(NOT KVX_NVCC)
  message(FATAL_ERROR "KVX_CUDA is on, but nvcc was not found. Set KVX_NVCC, or turn it off.")
endif()
set(KVX_CUDA_ARCHITECTURES 80 90 CACHE STRING
  "Compute capabilities to compile for. The last also serves later GPUs, as PTX")

include(cmake/cuda_headers.cmake)

set(targets "")
foreach(architecture IN LISTS KVX_CUDA_ARCHITECTURES)
  list(APPEND targets -gencode arch=compute_${architecture},code=sm_${architecture})
  set(newest ${architecture})
endforeach()

set(module "${PROJECT_BINARY_DIR}/kvx_kernels.fatbin")
# The codecs' bytes depend on where a multiply and an add are fused, so only the code fuses.
add_custom_command(OUTPUT "${module}" DEPENDS src/cuda/kernels/module.cu DEPFILE "${module}.d"
  COMMAND "${KVX_NVCC}" -fatbin -std=c++20 -O3 -fmad=false -ccbin "${CMAKE_CXX_COMPILER}"
    -allow-unsupported-compiler --threads 0 -Xfatbin=-compress-all ${targets}
    -gencode arch=compute_${newest},code=compute_${newest}
    "$<$<BOOL:${KVX_WERROR}>:-Werror=all-warnings;-Xptxas=-warn-spills,-warn-lmem-usage>"
    -MD -MF "${module}.d" -I "${PROJECT_SOURCE_DIR}/src" -I "${PROJECT_SOURCE_DIR}/src/cpp"
    "${PROJECT_SOURCE_DIR}/src/cuda/kernels/module.cu" -o "${module}"
  COMMENT "Compiling the CUDA kernels" COMMAND_EXPAND_LISTS VERBATIM)

kvx_add_folder(kvx src/cuda)
target_sources(kvx PRIVATE "${module}")
set_source_files_properties(src/cuda/gpu.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  OBJECT_DEPENDS "${module}" COMPILE_DEFINITIONS "KVX_CUDA_MODULE=\"${module}\"")
target_include_directories(kvx SYSTEM PRIVATE "${KVX_CUDA_INCLUDE_DIR}")
list(APPEND kvx_system_libraries ${CMAKE_DL_LIBS})
