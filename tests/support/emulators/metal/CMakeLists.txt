# Links the shipped Metal back end with a stand-in for Apple's runtime. It needs Clang on x86-64.
file(GLOB emulator_sources CONFIGURE_DEPENDS *.cpp ../*.cpp)
target_sources(kvx PRIVATE ${emulator_sources})
target_include_directories(kvx SYSTEM PRIVATE linux)
target_link_libraries(kvx PUBLIC ${CMAKE_DL_LIBS})
set_source_files_properties(shader_library.cpp TARGET_DIRECTORY kvx PROPERTIES COMPILE_DEFINITIONS
  "KVX_COMPILE_SHADER=\"${Python_EXECUTABLE}\",\"-IS\",\"${CMAKE_CURRENT_SOURCE_DIR}/compile_shader.py\",\"${CMAKE_CXX_COMPILER}\",\"${CMAKE_CURRENT_BINARY_DIR}/shaders\"")
