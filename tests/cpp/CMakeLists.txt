option(KVX_TEST_EMULATED_AVX512 "Also run the AVX-512 and VNNI source over software intrinsics" OFF)

function(kvx_add_tests name)
  add_executable(${name} main.cpp ${ARGN})
  kvx_configure(${name})
  target_link_libraries(${name} PRIVATE kvx)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

kvx_add_tests(kvx_tests edits_test.cpp kernels_test.cpp rule_test.cpp stored_test.cpp
  threads_test.cpp)
# Apart, because it replaces the allocators, which the sanitizers need for the others.
kvx_add_tests(kvx_failure_tests disk_failures_test.cpp failures_test.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(kvx_failure_tests PRIVATE LINKER:--wrap=mmap,--wrap=mremap
    LINKER:--wrap=pwritev,--wrap=fsync,--wrap=rename,--wrap=linkat,--wrap=posix_fallocate)
endif()

if(KVX_TEST_EMULATED_AVX512)
  target_sources(kvx PRIVATE avx512_emulated.cpp avx_vnni_emulated.cpp)
  set_source_files_properties(avx512_emulated.cpp avx_vnni_emulated.cpp TARGET_DIRECTORY kvx
    PROPERTIES COMPILE_OPTIONS "-O1;-Wno-psabi")
  target_compile_definitions(kvx PRIVATE KVX_EMULATED_AVX512)
endif()

add_executable(kvx_example ${PROJECT_SOURCE_DIR}/examples/decode_step.cpp)
target_link_libraries(kvx_example PRIVATE kvx::kvx)
add_test(NAME kvx_example COMMAND kvx_example)
