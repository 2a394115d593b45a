# The plug-ins for other runtimes. Each folder of src/hosts that is named at the end describes its own.
include(CheckLinkerFlag)

# Compiles a host's sources, which see kvx's public headers and no others.
function(kvx_configure_host target)
  kvx_configure(${target})
  set_property(TARGET ${target} PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/src)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KVX_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${target} PRIVATE kvx)
endfunction()

# Makes kvx_RUNTIME_plugin: a shared library that holds its own kvx, and exports only EXPORTS.
function(kvx_add_plugin runtime)
  cmake_parse_arguments(PARSE_ARGV 1 plugin "" "" "SOURCES;EXPORTS")
  set(target kvx_${runtime}_plugin)
  add_library(${target} SHARED ${plugin_SOURCES})
  kvx_configure_host(${target})
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME kvx_${runtime}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  if(APPLE)
    list(TRANSFORM plugin_EXPORTS PREPEND LINKER:-exported_symbol,_)
    target_link_options(${target} PRIVATE LINKER:-dead_strip ${plugin_EXPORTS})
  else()
    set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.elf)
    file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: ${plugin_EXPORTS}; local: *; };\n")
    # The host keeps pointers into the plug-in, so it must stay loaded.
    target_link_options(${target} PRIVATE LINKER:--gc-sections,--as-needed,-z,nodelete,-z,defs
      "LINKER:--version-script=${exports}" $<$<BOOL:${ANDROID}>:LINKER:-z,max-page-size=16384>)
    # A plug-in that loaded the system's C++ runtime would keep a host from loading its newer one.
    # libgcc stays shared, as an exception of the host's would abort in a second unwinder.
    check_linker_flag(CXX -static-libstdc++ KVX_HAS_STATIC_LIBSTDCXX)
    if(KVX_HAS_STATIC_LIBSTDCXX AND NOT ANDROID)
      target_link_options(${target} PRIVATE -static-libstdc++)
    endif()
  endif()
  if(KVX_INSTALL)
    install(TARGETS ${target})
  endif()
endfunction()

add_subdirectory(src/hosts/ggml)
add_subdirectory(src/hosts/onnxruntime)
