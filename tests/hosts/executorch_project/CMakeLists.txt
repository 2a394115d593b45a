# A user's project. It finds kvx's package, or adds the checkout in KVX_CHECKOUT.
cmake_minimum_required(VERSION 3.28)
project(uses_kvx_in_executorch CXX)
add_compile_options(-Wall -Wextra -Werror)

find_package(executorch REQUIRED)
if(KVX_CHECKOUT)
  add_subdirectory(${KVX_CHECKOUT} kvx EXCLUDE_FROM_ALL)
else()
  find_package(kvx REQUIRED COMPONENTS executorch)
endif()

# No source of this program names anything of kvx's, which comes by way of a static library.
add_library(layer STATIC layer.cpp)
target_link_libraries(layer PRIVATE executorch::runtime kvx::executorch)
add_executable(program program.cpp)
target_link_libraries(program PRIVATE layer)
target_link_options(program PRIVATE LINKER:--gc-sections)

# Loading this library gives the kernel to ExecuTorch's Python bindings.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(kvx_kernel SHARED ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(kvx_kernel PRIVATE kvx::executorch)

add_library(driver SHARED driver.cpp)
target_link_libraries(driver PRIVATE executorch::runtime kvx::executorch)
target_link_options(driver PRIVATE LINKER:--wrap=_Znwm
  LINKER:--wrap=_ZN10executorch9extension12parallel_forElllNS_7runtime11FunctionRefIFvllEEE)
