# An app that builds ggml in, and links kvx::ggml.
cmake_minimum_required(VERSION 3.25)
project(app C CXX)
set(BUILD_SHARED_LIBS OFF)
set(GGML_NATIVE OFF)
add_subdirectory(${GGML_SOURCE} ggml)
find_package(kvx REQUIRED)

add_executable(app main.c)
target_link_libraries(app PRIVATE kvx::ggml ggml)
