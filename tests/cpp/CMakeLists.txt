option(KVX_TEST_EMULATED_AVX512 "Also run the AVX-512 source over software intrinsics" OFF)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(kvx_tests main.cpp ${test_sources})
kvx_configure(kvx_tests)
target_link_libraries(kvx_tests PRIVATE kvx)
add_test(NAME kvx_tests COMMAND kvx_tests)

if(KVX_TEST_EMULATED_AVX512)
  target_sources(kvx PRIVATE avx512_emulated.cpp)
  set_source_files_properties(avx512_emulated.cpp TARGET_DIRECTORY kvx
    PROPERTIES COMPILE_OPTIONS "-O1;-Wno-psabi")
  target_compile_definitions(kvx PRIVATE KVX_EMULATED_AVX512)
endif()

add_executable(kvx_example ${PROJECT_SOURCE_DIR}/examples/decode_step.cpp)
target_link_libraries(kvx_example PRIVATE kvx::kvx)
add_test(NAME kvx_example COMMAND kvx_example)
