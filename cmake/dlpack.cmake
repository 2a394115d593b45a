# Sets KVX_DLPACK_INCLUDE_DIR to the folder that holds dlpack/dlpack.h (version 1.2 or later).
# In order: the value given, the apache-tvm-ffi Python package, an installed header, a download.

function(kvx_has_current_dlpack result folder)
  file(STRINGS "${folder}/dlpack/dlpack.h" found REGEX "struct DLPackExchangeAPI")
  if(NOT found)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

kvx_find_in_python(KVX_DLPACK_INCLUDE_DIR tvm_ffi include dlpack/dlpack.h)

if(NOT KVX_DLPACK_INCLUDE_DIR)
  find_path(KVX_DLPACK_INCLUDE_DIR dlpack/dlpack.h VALIDATOR kvx_has_current_dlpack)
endif()

if(NOT KVX_DLPACK_INCLUDE_DIR)
  include(FetchContent)
  # SOURCE_SUBDIR names a folder with no CMake project, so that only the header is taken.
  FetchContent_Declare(dlpack GIT_REPOSITORY https://github.com/dmlc/dlpack.git GIT_TAG v1.3
    GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(dlpack)
  set(KVX_DLPACK_INCLUDE_DIR "${dlpack_SOURCE_DIR}/include")
endif()
