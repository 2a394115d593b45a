# The shared library, and the installation of both libraries with their headers and package files.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A program in C must link the C++ runtime too, and may not have enabled C++ to learn its name.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|c\\+\\+abi|m)$")
if(NOT runtime MATCHES "c\\+\\+")
  list(PREPEND runtime c++)  # where CMake cannot tell, as for Apple's and Android's toolchains
endif()
list(REMOVE_DUPLICATES runtime)
target_link_libraries(kvx INTERFACE "$<$<LINK_LANGUAGE:C>:${runtime}>")
set_target_properties(kvx PROPERTIES EXPORT_NAME static)
set(libraries kvx)

if(KVX_SHARED)
  add_library(kvx_shared SHARED $<TARGET_OBJECTS:kvx>)
  add_library(kvx::shared ALIAS kvx_shared)
  list(APPEND libraries kvx_shared)
  kvx_offer_headers(kvx_shared)
  target_link_libraries(kvx_shared PRIVATE ${kvx_system_libraries})
  set_target_properties(kvx_shared PROPERTIES OUTPUT_NAME kvx EXPORT_NAME shared LINKER_LANGUAGE CXX
    VERSION ${PROJECT_VERSION} SOVERSION 0)
  # Without a list, the standard library's templates would be exported too.
  if(APPLE)
    target_link_options(kvx_shared PRIVATE LINKER:-dead_strip
      "LINKER:-exported_symbols_list,${PROJECT_SOURCE_DIR}/cmake/exports.apple")
  else()
    configure_file(cmake/exports.elf.in exports.elf @ONLY)
    # kvx's threads never end, so its code must stay loaded. Android's pages may be 16 KB.
    target_link_options(kvx_shared PRIVATE LINKER:--gc-sections,--as-needed,-z,nodelete
      "LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.elf"
      $<$<BOOL:${ANDROID}>:LINKER:-z,max-page-size=16384>)
  endif()
endif()

if(NOT KVX_INSTALL)
  return()
endif()

if(SKBUILD)
  set(CMAKE_INSTALL_INCLUDEDIR kvx/include)
  set(CMAKE_INSTALL_LIBDIR kvx/lib)
endif()
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvx)

install(TARGETS ${libraries} EXPORT kvx INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY src/cpp/include/kvx TYPE INCLUDE)
# kvx's headers find this copy beside them, and it clashes with no other.
install(FILES "${KVX_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h"
  DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kvx/dlpack)

install(EXPORT kvx NAMESPACE kvx:: FILE kvxTargets.cmake DESTINATION ${package_dir})
configure_file(cmake/kvxConfig.cmake.in kvxConfig.cmake @ONLY)
write_basic_package_version_file(kvxConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvxConfig.cmake ${PROJECT_BINARY_DIR}/kvxConfigVersion.cmake
  DESTINATION ${package_dir})
install(DIRECTORY src/hosts/executorch DESTINATION ${package_dir})

if(NOT SKBUILD)
  install(FILES cmake/PrivacyInfo.xcprivacy DESTINATION ${CMAKE_INSTALL_DATADIR}/kvx)

  set(private_libraries ${runtime} ${kvx_system_libraries})
  list(TRANSFORM private_libraries PREPEND -l REGEX "^[^-]")
  list(JOIN private_libraries " " private_libraries)
  # Relative, so that the installation can be moved.
  file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/kvx.pc.in kvx.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/kvx.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
