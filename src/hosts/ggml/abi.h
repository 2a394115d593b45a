// The part of ggml's binary interface that the plug-in uses. It is declared here, so that one
// binary serves many releases and needs none of their headers. probes.h checks it at run time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvx::ggml {

struct Backend;
struct Context;
struct Device;
struct Graph;

enum class Type : int32_t { kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ8_0 = 8, kI32 = 26, kBF16 = 30 };
enum class Status : int32_t { kFailed = -1, kSuccess = 0 };
inline constexpr int kCpuDeviceType = 0;
inline constexpr int32_t kNoOp = 0;  // of a graph's inputs

// A tensor, which is also the operation that computes it. Its fastest axis comes first.
struct Node {
  Type type;
  void* buffer;
  int64_t sizes[4];
  size_t strides[4];  // in bytes
  int32_t op;
  int32_t parameters[16];
  int32_t flags;
  Node* sources[10];
  Node* viewed;
  size_t view_offset;
  std::byte* data;
  char name[64];
};

// The sources of flash attention, with their axes.
enum Source {
  kQueries,  // [dim, queries, heads, streams]
  kKeys,     // [dim, cells, KV heads, streams]
  kValues,   // the same
  kMask,     // [cells, queries or more, heads or 1, streams or fewer], float16 terms
  kSinks,    // [heads]
  kRows,     // [the mask's columns, streams], the cell of each column, or -1
  kKnownSources,
};

// The parameters of flash attention.
struct AttentionParameters {
  float scale;
  float alibi;
  float softcap;
  int32_t precision;     // at most float32's, which kvx always has
  int32_t most_visible;  // a promise about the mask, which changes no result
};

// The parameters of an operation that calls a function on each of ggml's threads.
using CustomFunction = void (*)(Node* node, int thread, int threads, void* context);
struct CustomParameters {
  CustomFunction function;
  int threads;
  void* context;
};
inline constexpr int kAllThreads = -1;

struct ContextOptions {
  size_t bytes;
  void* memory;
  bool leaves_data_out;
};

// What a loadable back end hands to ggml.
struct Registration {
  int api_version;
  const char* (*name)(Registration*);
  size_t (*device_count)(Registration*);
  Device* (*device)(Registration*, size_t);
  void* (*find_function)(Registration*, const char*);
  void* context;
};

// Each is the result, the name after "ggml_", and the parameters.
#define KVX_GGML_FUNCTIONS(X)                                                                      \
  X(const char*, version, ())                                                                      \
  X(Context*, init, (ContextOptions))                                                              \
  X(void, free, (Context*))                                                                        \
  X(const char*, type_name, (Type))                                                                \
  X(const char*, op_name, (int32_t))                                                               \
  X(Node*, new_tensor_4d, (Context*, Type, int64_t, int64_t, int64_t, int64_t))                    \
  X(const char*, get_name, (const Node*))                                                          \
  X(void*, get_data, (const Node*))                                                                \
  X(size_t, quantize_chunk, (Type, const float*, void*, int64_t, int64_t, int64_t, const float*))  \
  X(Node*, flash_attn_ext, (Context*, Node*, Node*, Node*, Node*, float, float, float))            \
  X(void, flash_attn_ext_add_sinks, (Node*, Node*))                                                \
  X(Node*, custom_4d,                                                                              \
    (Context*, Type, int64_t, int64_t, int64_t, int64_t, Node**, int, CustomFunction, int, void*)) \
  X(Graph*, new_graph, (Context*))                                                                 \
  X(void, build_forward_expand, (Graph*, Node*))                                                   \
  X(int, graph_n_nodes, (Graph*))                                                                  \
  X(Node*, graph_node, (Graph*, int))                                                              \
  X(Backend*, backend_dev_init, (Device*, const char*))                                            \
  X(Registration*, backend_dev_backend_reg, (Device*))                                             \
  X(const char*, backend_reg_name, (Registration*))                                                \
  X(size_t, backend_reg_dev_count, (Registration*))                                                \
  X(Device*, backend_reg_dev_get, (Registration*, size_t))                                         \
  X(void*, backend_reg_get_proc_address, (Registration*, const char*))                             \
  X(Status, backend_graph_compute_async, (Backend*, Graph*))                                       \
  X(void, backend_free, (Backend*))

// Older releases lack these.
#define KVX_GGML_OPTIONAL_FUNCTIONS(X) \
  X(Node*, flash_attn_ext_rows, (Context*, Node*, Node*, Node*, Node*, Node*, float, float, float))

// The functions of the ggml that the program runs with.
struct Api {
#define KVX_POINTER(Result, name, parameters) Result(*name) parameters = nullptr;
  KVX_GGML_FUNCTIONS(KVX_POINTER)
  KVX_GGML_OPTIONAL_FUNCTIONS(KVX_POINTER)
#undef KVX_POINTER
};

}  // namespace kvx::ggml
