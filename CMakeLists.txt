cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(kvx VERSION ${version} DESCRIPTION "The KV cache of a language model as a library"
  LANGUAGES CXX)

option(KVX_BUILD_PYTHON "Build the Python module" OFF)
option(KVX_BUILD_TESTS "Build the C++ tests" OFF)
if(APPLE AND (CMAKE_OSX_ARCHITECTURES STREQUAL arm64
    OR (NOT CMAKE_OSX_ARCHITECTURES AND CMAKE_SYSTEM_PROCESSOR MATCHES "arm64|aarch64")))
  set(apple_silicon ON)
endif()
option(KVX_METAL "Build the Metal back end" ${apple_silicon})
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  find_program(KVX_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(KVX_NVCC)
  execute_process(COMMAND "${KVX_NVCC}" --version OUTPUT_VARIABLE nvcc_version)
endif()
if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
  set(has_nvcc ON)
endif()
option(KVX_CUDA "Build the CUDA back end, which needs nvcc 12 or later" ${has_nvcc})
option(KVX_UNITY_BUILD "Compile each folder as one unit" ON)
if((PROJECT_IS_TOP_LEVEL AND NOT KVX_BUILD_PYTHON) OR BUILD_SHARED_LIBS)
  set(wants_shared ON)
endif()
option(KVX_SHARED "Also build the shared library" ${wants_shared})
option(KVX_PLUGINS "Build the plug-ins for ggml and ONNX Runtime" ${PROJECT_IS_TOP_LEVEL})
option(KVX_INSTALL "Install the libraries and their headers" ${PROJECT_IS_TOP_LEVEL})
option(KVX_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

if(KVX_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(cmake/python_package.cmake)
include(cmake/dlpack.cmake)
include(cmake/json.cmake)

function(kvx_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src/cpp)
  # The quantizers' bytes depend on where a multiply and an add are fused, so only the code fuses.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    -ffp-contract=off -fno-math-errno -ffunction-sections -fdata-sections
    $<$<BOOL:${KVX_WERROR}>:-Werror>)
  target_compile_definitions(${target} PRIVATE KVX_VERSION="${PROJECT_VERSION}")
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    POSITION_INDEPENDENT_CODE ON)
endfunction()

function(kvx_offer_headers target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src/cpp/include>")
  target_include_directories(${target} SYSTEM PUBLIC "$<BUILD_INTERFACE:${KVX_DLPACK_INCLUDE_DIR}>")
endfunction()

# Each folder compiles as one unit, which takes a third of the time. Instruction sets must not mix.
function(kvx_add_folder target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
  target_sources(${target} PRIVATE ${sources})
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KVX_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
endfunction()

file(GLOB kvx_instruction_sets CONFIGURE_DEPENDS src/cpp/cpu/isa/*.cpp)
add_library(kvx STATIC ${kvx_instruction_sets} src/cpp/devices.cpp)
foreach(folder base formats backend cpu cache cache/attend cache/centring cache/edit cache/exact
    cache/paging cache/prefix cache/queue cache/sparse persist ops capi)
  kvx_add_folder(kvx src/cpp/${folder})
endforeach()
# The JSON parser is large, and runs only once for a file.
set_source_files_properties(src/cpp/persist/header.cpp PROPERTIES COMPILE_OPTIONS -Os)
# Phones want a small library, so on Arm only the kernels that it uses get the larger code of -O3.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_options(kvx PRIVATE $<$<CONFIG:Release>:-O2>)
  # Without this, GCC reorders the kernels' products until it runs out of registers.
  set(keep_order $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  set_source_files_properties(src/cpp/cpu/isa/neon.cpp
    PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>;${keep_order}")
  # These only check and pass on arguments, wait for files, or run on request, once, or with CUDA.
  file(GLOB kvx_cold_sources src/cpp/capi/*.cpp src/cpp/ops/*.cpp src/cpp/persist/*.cpp
    src/cpp/base/cores.cpp src/cpp/base/file.cpp src/cpp/base/message.cpp
    src/cpp/base/replacement.cpp src/cpp/base/resources.cpp
    src/cpp/backend/devices.cpp src/cpp/backend/layout.cpp
    src/cpp/cache/cache.cpp src/cpp/cache/host_commands.cpp
    src/cpp/cache/private_api.cpp src/cpp/cache/self_check.cpp
    src/cpp/cache/paging/compactor.cpp src/cpp/cache/prefix/*.cpp src/cpp/cache/queue/*.cpp
    src/cpp/cache/sparse/summary_access.cpp src/cpp/cpu/isa/portable.cpp)
  set_source_files_properties(${kvx_cold_sources} PROPERTIES COMPILE_OPTIONS -Os)
endif()
kvx_configure(kvx)
kvx_offer_headers(kvx)
target_include_directories(kvx PRIVATE src)
target_include_directories(kvx SYSTEM PRIVATE ${KVX_JSON_INCLUDE_DIR})
set(kvx_system_libraries "")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  set(kvx_system_libraries -pthread)
endif()
if(KVX_CUDA)
  include(cmake/cuda.cmake)
else()
  kvx_add_folder(kvx src/cuda/stub)
endif()
if(KVX_METAL)
  include(cmake/metal.cmake)
else()
  kvx_add_folder(kvx src/metal/stub)
endif()
target_link_libraries(kvx PUBLIC ${kvx_system_libraries})

add_library(kvx::static ALIAS kvx)
set(kvx_default_kind static)
if(BUILD_SHARED_LIBS AND KVX_SHARED)
  set(kvx_default_kind shared)
endif()
include(cmake/install.cmake)
if(KVX_PLUGINS)
  include(cmake/plugins.cmake)
endif()
get_target_property(default_library kvx::${kvx_default_kind} ALIASED_TARGET)
add_library(kvx::kvx ALIAS ${default_library})
include(src/hosts/executorch/target.cmake)

if(KVX_BUILD_PYTHON)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE)
  kvx_add_folder(_core src/cpp/bindings)
  kvx_configure(_core)
  target_link_libraries(_core PRIVATE kvx ${CMAKE_DL_LIBS})
  if(NOT APPLE AND NOT KVX_BUILD_TESTS)
    # An extension that links kvx keeps its own copy.
    target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  install(TARGETS _core LIBRARY DESTINATION kvx)
  # kvx.mlx_lm compiles these against the user's own MLX.
  install(FILES src/hosts/mlx/primitive.cpp src/cpp/bindings/mlx_table.h DESTINATION kvx/lib/mlx)
endif()

if(KVX_BUILD_TESTS)
  enable_testing()
  enable_language(C)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_subdirectory(tests/c)
  add_subdirectory(tests/cpp)
  if(KVX_METAL AND NOT APPLE)
    add_subdirectory(tests/support/emulators/metal)
  endif()
endif()
