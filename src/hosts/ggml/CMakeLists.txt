# The ggml plug-in, as the shared library that `kvx run` loads, and as kvx::ggml for an app to link.
add_library(kvx_ggml_objects OBJECT
  attention.cpp graph.cpp hooks.cpp pieces.cpp probes.cpp report.cpp self_check.cpp)
kvx_configure_host(kvx_ggml_objects)

kvx_add_plugin(ggml
  SOURCES shared_entry.cpp $<TARGET_OBJECTS:kvx_ggml_objects>
  EXPORTS ggml_backend_init ggml_backend_score kvx_ggml_install kvx_ggml_served_nodes)

add_library(kvx_ggml STATIC static_entry.cpp $<TARGET_OBJECTS:kvx_ggml_objects>)
add_library(kvx::ggml ALIAS kvx_ggml)
kvx_configure_host(kvx_ggml)
target_link_libraries(kvx_ggml PUBLIC kvx)
set_target_properties(kvx_ggml PROPERTIES EXPORT_NAME ggml OUTPUT_NAME kvx_ggml_static)
if(APPLE)
  # Older releases of ggml lack this function, and Apple's linker wants to be told.
  target_link_options(kvx_ggml INTERFACE LINKER:-U,_ggml_flash_attn_ext_rows)
endif()
if(KVX_INSTALL)
  install(TARGETS kvx_ggml EXPORT kvx)
endif()
