// What the plug-in declares, against ggml's own headers. It passes if it compiles.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <type_traits>

#include "hosts/ggml/abi.h"

using namespace kvx::ggml;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs))

SAME_FIELD(Node, type, ggml_tensor, type);
SAME_FIELD(Node, sizes, ggml_tensor, ne);
SAME_FIELD(Node, strides, ggml_tensor, nb);
SAME_FIELD(Node, op, ggml_tensor, op);
SAME_FIELD(Node, parameters, ggml_tensor, op_params);
SAME_FIELD(Node, sources, ggml_tensor, src);
SAME_FIELD(Node, viewed, ggml_tensor, view_src);
SAME_FIELD(Node, data, ggml_tensor, data);
SAME_FIELD(Node, name, ggml_tensor, name);
SAME_FIELD(CustomParameters, function, ggml_custom_op_params, fun);
SAME_FIELD(CustomParameters, threads, ggml_custom_op_params, n_tasks);
SAME_FIELD(CustomParameters, context, ggml_custom_op_params, userdata);
SAME_FIELD(ContextOptions, bytes, ggml_init_params, mem_size);
SAME_FIELD(ContextOptions, memory, ggml_init_params, mem_buffer);
SAME_FIELD(ContextOptions, leaves_data_out, ggml_init_params, no_alloc);
SAME_FIELD(Registration, api_version, ggml_backend_reg, api_version);
SAME_FIELD(Registration, context, ggml_backend_reg, context);
static_assert(sizeof(ContextOptions) == sizeof(ggml_init_params));
static_assert(sizeof(Registration) == sizeof(ggml_backend_reg));

static_assert(int(Status::kFailed) == GGML_STATUS_FAILED);
static_assert(int(Status::kSuccess) == GGML_STATUS_SUCCESS);
static_assert(kNoOp == GGML_OP_NONE);
static_assert(kCpuDeviceType == GGML_BACKEND_DEVICE_TYPE_CPU && kAllThreads == GGML_N_TASKS_MAX);

// Two types are passed alike if they have one size, and both or neither are floats.
template <class Type>
constexpr int passed_as() {
  if constexpr (std::is_void_v<Type>) {
    return 0;
  } else {
    return std::is_floating_point_v<Type> ? -int{sizeof(Type)} : int{sizeof(Type)};
  }
}

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool are_called_alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return passed_as<Result>() == passed_as<TheirResult>() &&
         ((passed_as<Ours>() == passed_as<Theirs>()) && ...);
}

#define CHECK_FUNCTION(Result, name, parameters) \
  static_assert(are_called_alike(Api{}.name, &ggml_##name));
KVX_GGML_FUNCTIONS(CHECK_FUNCTION)
KVX_GGML_OPTIONAL_FUNCTIONS(CHECK_FUNCTION)
