# A program that was built for the first release must run with a library whose structs are longer.
# first_release/kvx holds that release's C headers. Never edit them.
set(headers ${PROJECT_SOURCE_DIR}/src/cpp/include/kvx)
set(first_release ${CMAKE_CURRENT_SOURCE_DIR}/first_release)
set(later_release ${CMAKE_CURRENT_BINARY_DIR}/later_release)

# The header of a later release is today's with one more field in every struct, whose default is 7.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers}/kvx.h)
file(READ ${headers}/kvx.h header)
string(REPLACE "\n} kvx_" "\n  int64_t added;\n} kvx_" header "${header}")
string(REPLACE "  return options;" "  options.added = 7;\n  return options;" header "${header}")
string(REGEX REPLACE "#include \"([a-z]+\\.h)\"" "#include \"kvx/\\1\"" header "${header}")
file(CONFIGURE OUTPUT ${later_release}/kvx/kvx.h CONTENT "${header}" @ONLY)

# The C ABI is compiled again with that header. A program that links these objects takes only the
# rest of kvx from the static library.
add_library(kvx_later_capi OBJECT)
kvx_add_folder(kvx_later_capi src/cpp/capi)
kvx_configure(kvx_later_capi)
target_include_directories(kvx_later_capi BEFORE PRIVATE ${later_release})
target_link_libraries(kvx_later_capi PRIVATE kvx)

function(kvx_add_first_release_tests name)
  kvx_add_c_tests(${name} ${ARGN})
  target_include_directories(${name} BEFORE PRIVATE ${first_release})
  target_link_libraries(${name} PRIVATE kvx_later_capi)
endfunction()

# These files use nothing that is newer than the first release. Test what is newer in other files.
kvx_add_first_release_tests(kvx_c_first_release_tests
  ../main.c ../host_test.c ../misuse_test.c ../ops_test.c ../sequence_test.c offsets.c)
kvx_add_first_release_tests(kvx_c_struct_size_tests sizes_test.c)

# Only the library's own code can see what it takes for a field that a caller's struct lacks.
add_executable(kvx_c_added_field_tests added_field_test.cpp)
kvx_configure(kvx_c_added_field_tests)
target_include_directories(kvx_c_added_field_tests BEFORE PRIVATE ${later_release})
target_link_libraries(kvx_c_added_field_tests PRIVATE kvx_later_capi kvx)
add_test(NAME kvx_c_added_field_tests COMMAND kvx_c_added_field_tests)

# offsets.c holds for the first release's header above, and for today's here.
target_sources(kvx_c_tests PRIVATE offsets.c)
