# Defines kvx::executorch, if the project already has ExecuTorch's targets. ExecuTorch's ABI is C++,
# so this folder is installed as source and compiles in the project that uses it.
function(kvx_add_executorch_target)
  # These are the runtime's names in the wheel, in a shared build and in a static build.
  set(runtime "")
  foreach(name executorch::runtime executorch_shared executorch_core)
    if(TARGET ${name})
      set(runtime ${name})
      break()
    endif()
  endforeach()
  if(NOT runtime OR TARGET kvx_executorch)
    return()
  endif()

  set(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  add_library(kvx_executorch STATIC EXCLUDE_FROM_ALL
    "${folder}/attend.cpp" "${folder}/call.cpp" "${folder}/kernels.cpp")
  add_library(kvx::executorch ALIAS kvx_executorch)
  target_include_directories(kvx_executorch INTERFACE "${folder}/include")
  # The wheel's runtime brings the thread pool along. A build from source has a target for it.
  target_link_libraries(kvx_executorch PRIVATE
    kvx::kvx ${runtime} $<TARGET_NAME_IF_EXISTS:extension_threadpool>)
  # kvx reports by exceptions, which projects that use ExecuTorch often turn off.
  target_compile_options(kvx_executorch PRIVATE -fexceptions)
  set_target_properties(kvx_executorch PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

  # Nothing calls the registration, so the linker would drop it unless told to look for its file.
  if(APPLE)
    target_link_options(kvx_executorch INTERFACE LINKER:-u,_kvx_executorch_served_nodes)
  else()
    # The registry keeps pointers into a shared library that holds the kernel, so it must stay loaded.
    target_link_options(kvx_executorch INTERFACE LINKER:--undefined=kvx_executorch_served_nodes
      "$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>:LINKER:-z$<COMMA>nodelete>")
  endif()
endfunction()

kvx_add_executorch_target()
