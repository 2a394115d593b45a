# Adds the CUDA back end to kvx's objects. nvcc compiles only the kernels, into a fat binary that the
# library embeds. The host code is plain C++ that loads the driver at run time.

if(NOT KVX_NVCC)
  message(FATAL_ERROR "KVX_CUDA is on, but nvcc was not found. Set KVX_NVCC, or turn it off.")
endif()
# Only an Arm host can be a Jetson, and Orin loads no image for another GPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(usual 87 90 100 110 120)
else()
  set(usual 80 90 100 120)
endif()
execute_process(COMMAND "${KVX_NVCC}" --list-gpu-code OUTPUT_VARIABLE known_to_nvcc)
set(default "")
foreach(architecture IN LISTS usual)
  if(known_to_nvcc MATCHES "sm_${architecture}\n")
    list(APPEND default ${architecture})
  endif()
endforeach()
set(KVX_CUDA_ARCHITECTURES ${default} CACHE STRING
  "Compute capabilities to compile for. Any other GPU compiles the PTX on its first use")

option(KVX_CUDA_LINES "Keep the kernels' line numbers, for compute-sanitizer" OFF)

include(cmake/cuda_headers.cmake)

# The kernels use nothing newer than sm_90, so the images share the slow first half of compiling.
set(targets "")
set(oldest 90)
foreach(architecture IN LISTS KVX_CUDA_ARCHITECTURES)
  if(architecture LESS 89)
    set(source 80)
  elseif(architecture EQUAL 89)
    set(source 89)
  else()
    set(source 90)
  endif()
  list(APPEND targets -gencode arch=compute_${source},code=sm_${architecture})
  if(source LESS oldest)
    set(oldest ${source})
  endif()
endforeach()

set(module "${PROJECT_BINARY_DIR}/kvx_kernels.fatbin")
# The codecs' bytes depend on where a multiply and an add are fused, so only the code fuses.
add_custom_command(OUTPUT "${module}" DEPENDS src/cuda/kernels/module.cu DEPFILE "${module}.d"
  COMMAND "${KVX_NVCC}" -fatbin -std=c++20 -O3 -fmad=false -ccbin "${CMAKE_CXX_COMPILER}"
    -allow-unsupported-compiler --threads 0 -Xfatbin=-compress-all ${targets}
    -gencode arch=compute_${oldest},code=compute_${oldest}
    "$<$<BOOL:${KVX_CUDA_LINES}>:-lineinfo>"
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
