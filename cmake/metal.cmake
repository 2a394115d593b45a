# Adds the Metal back end to the target kvx.

if(NOT APPLE AND (SKBUILD OR NOT KVX_BUILD_TESTS))
  message(FATAL_ERROR "KVX_METAL is on, but Metal needs macOS or iOS. Turn it off.")
endif()

# Appends a file to `source`, with the files that it includes in quotes pasted in, each only once.
# `pasted` lists those that `source` holds.
function(kvx_paste_shader name)
  if(name IN_LIST pasted)
    return()
  endif()
  list(APPEND pasted "${name}")
  set(path "${PROJECT_SOURCE_DIR}/src/${name}")
  if(NOT EXISTS "${path}")
    set(path "${PROJECT_SOURCE_DIR}/src/cpp/${name}")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(STRINGS "${path}" includes REGEX "^#include \"")
  foreach(line IN LISTS includes)
    string(REGEX MATCH "\"(.*)\"" quoted "${line}")
    kvx_paste_shader("${CMAKE_MATCH_1}")
  endforeach()
  file(READ "${path}" text)
  string(REGEX REPLACE "\n#(pragma once|include \"[^\n]*)" "\n" text "${text}")
  string(APPEND source "#line 1 \"${name}\"\n${text}")
  return(PROPAGATE source pasted)
endfunction()

# The shaders are embedded as text, so building needs no Metal compiler.
set(embedded "")
foreach(library Move Centred Transfer Decode Prefill Ops)
  set(source "")
  set(pasted "")
  string(TOLOWER "metal/shaders/${library}.metal" root)
  kvx_paste_shader("${root}")
  string(APPEND embedded "constexpr char k${library}Source[] = R\"shader(${source})shader\";\n")
endforeach()
file(CONFIGURE OUTPUT generated/metal_sources.h CONTENT "@embedded@" @ONLY)

file(GLOB kvx_metal_sources CONFIGURE_DEPENDS src/metal/*.cpp)
target_sources(kvx PRIVATE ${kvx_metal_sources})
target_include_directories(kvx PRIVATE "${PROJECT_BINARY_DIR}/generated")
set_source_files_properties(src/metal/commands.cpp src/metal/gpu.cpp
  PROPERTIES COMPILE_OPTIONS -fblocks)
if(APPLE)
  # A command-line program finds the default GPU only if it links CoreGraphics.
  list(APPEND kvx_system_libraries
    "-framework Metal" "-framework Foundation" "-framework CoreGraphics" -lobjc)
endif()
