file(GLOB sources CONFIGURE_DEPENDS *.cpp)
kvx_add_plugin(onnxruntime SOURCES ${sources} EXPORTS RegisterCustomOps)
