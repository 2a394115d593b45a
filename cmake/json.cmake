# Sets KVX_JSON_INCLUDE_DIR to the folder that holds nlohmann/json.hpp.
# In order: the value given, the nlohmann-json Python package, an installed header, a download.

kvx_find_in_python(KVX_JSON_INCLUDE_DIR nlohmann_json include nlohmann/json.hpp)

if(NOT KVX_JSON_INCLUDE_DIR)
  find_path(KVX_JSON_INCLUDE_DIR nlohmann/json.hpp)
endif()

if(NOT KVX_JSON_INCLUDE_DIR)
  include(FetchContent)
  FetchContent_Declare(json GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.12.0
    GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(json)
  set(KVX_JSON_INCLUDE_DIR "${json_SOURCE_DIR}/include")
endif()
