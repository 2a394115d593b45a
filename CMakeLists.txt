cmake_minimum_required(VERSION 3.25)
project(kvx LANGUAGES CXX)

option(KVX_BUILD_PYTHON "Build the Python module" OFF)
option(KVX_BUILD_TESTS "Build the C++ tests" OFF)
if(APPLE AND (CMAKE_OSX_ARCHITECTURES STREQUAL arm64
    OR (NOT CMAKE_OSX_ARCHITECTURES AND CMAKE_SYSTEM_PROCESSOR MATCHES "arm64|aarch64")))
  set(apple_silicon ON)
endif()
option(KVX_METAL "Build the Metal back end" ${apple_silicon})
option(KVX_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

if(KVX_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(Threads REQUIRED)
include(cmake/python_package.cmake)
include(cmake/dlpack.cmake)
include(cmake/json.cmake)

function(kvx_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src/cpp)
  # The quantizers' bytes depend on where a multiply and an add are fused, so only the code fuses.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    -ffp-contract=off -fno-math-errno $<$<BOOL:${KVX_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
endfunction()

file(GLOB kvx_sources CONFIGURE_DEPENDS
  src/cpp/*.cpp src/cpp/core/*.cpp src/cpp/formats/*.cpp src/cpp/ops/*.cpp
  src/cpp/stored/*.cpp src/cpp/cpu/*.cpp src/cpp/cpu/isa/*.cpp)
add_library(kvx STATIC ${kvx_sources})
add_library(kvx::kvx ALIAS kvx)
kvx_configure(kvx)
target_compile_features(kvx PUBLIC cxx_std_20)
target_include_directories(kvx PUBLIC src/cpp/include)
target_include_directories(kvx SYSTEM PUBLIC ${KVX_DLPACK_INCLUDE_DIR})
target_include_directories(kvx SYSTEM PRIVATE ${KVX_JSON_INCLUDE_DIR})
target_link_libraries(kvx PUBLIC Threads::Threads)
if(KVX_METAL)
  include(cmake/metal.cmake)
endif()

if(KVX_BUILD_PYTHON)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB kvx_binding_sources CONFIGURE_DEPENDS src/cpp/bindings/*.cpp)
  nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${kvx_binding_sources})
  kvx_configure(_core)
  target_link_libraries(_core PRIVATE kvx ${CMAKE_DL_LIBS})
  install(TARGETS _core LIBRARY DESTINATION kvx)
endif()

if(KVX_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(KVX_METAL AND NOT APPLE)
    add_subdirectory(tests/metal)
  endif()
endif()
