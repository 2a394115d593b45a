// Compiles only if the plug-in's declarations agree with ONNX Runtime's real header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "hosts/onnxruntime/abi.h"

namespace ours = kvx::ort::abi;

// Real<T> is a type of ours, written with the header's names.
template <class T>
struct Translation {
  using Type = T;
};
template <class T>
using Real = typename Translation<T>::Type;
template <class T>
struct Translation<T*> {
  using Type = Real<T>*;
};
template <class T>
struct Translation<const T> {
  using Type = const Real<T>;
};
template <class Result, class... Arguments>
struct Translation<Result(Arguments...)> {
  using Type = Real<Result>(Real<Arguments>...);
};
template <class Result, class... Arguments>
struct Translation<ours::Entry<Result, Arguments...>> {
  using Type = Real<Result (*)(Arguments...)>;
};

#define TRANSLATE(name, real)      \
  template <>                      \
  struct Translation<ours::name> { \
    using Type = real;             \
  }

TRANSLATE(Api, OrtApi);
TRANSLATE(CustomOp, OrtCustomOp);
TRANSLATE(Domain, OrtCustomOpDomain);
TRANSLATE(ElementType, ONNXTensorElementDataType);
TRANSLATE(ErrorCode, OrtErrorCode);
TRANSLATE(KernelContext, OrtKernelContext);
TRANSLATE(KernelInfo, OrtKernelInfo);
TRANSLATE(Logger, OrtLogger);
TRANSLATE(SessionOptions, OrtSessionOptions);
TRANSLATE(Severity, OrtLoggingLevel);
TRANSLATE(Status, OrtStatus);
TRANSLATE(TensorInfo, OrtTensorTypeAndShapeInfo);
TRANSLATE(TypeInfo, OrtTypeInfo);
TRANSLATE(Value, OrtValue);

// The header's functions may also be noexcept, which a conversion allows for.
#define CHECK_TYPE(name, real) \
  static_assert(std::is_convertible_v<decltype(real), Real<std::remove_const_t<decltype(name)>>>)

#define CHECK_ENTRY(name)                                                    \
  static_assert(ours::name.place * sizeof(void*) == offsetof(OrtApi, name)); \
  CHECK_TYPE(ours::name, OrtApi::name)

// The test lists every entry of the plug-in's header here.
CHECK_ENTRIES

#define CHECK_MEMBER(type, name, real)                                    \
  static_assert(offsetof(ours::type, name) == offsetof(Ort##type, real)); \
  CHECK_TYPE(ours::type::name, Ort##type::real)

CHECK_MEMBER(ApiBase, get_api, GetApi);
CHECK_MEMBER(ApiBase, get_release, GetVersionString);
CHECK_MEMBER(CustomOp, version, version);
CHECK_MEMBER(CustomOp, get_name, GetName);
CHECK_MEMBER(CustomOp, get_provider, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, count_inputs, GetInputTypeCount);
CHECK_MEMBER(CustomOp, count_outputs, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, destroy, KernelDestroy);
CHECK_MEMBER(CustomOp, create, CreateKernelV2);
CHECK_MEMBER(CustomOp, compute, KernelComputeV2);
CHECK_MEMBER(CustomOp, get_first_opset, GetStartVersion);
CHECK_MEMBER(CustomOp, get_last_opset, GetEndVersion);
static_assert(sizeof(ours::CustomOp) == sizeof(OrtCustomOp));

#define CHECK_VALUE(name, real) \
  static_assert(static_cast<int>(ours::name) == real && sizeof(ours::name) == sizeof(real))

CHECK_VALUE(ErrorCode::kFail, ORT_FAIL);
CHECK_VALUE(ErrorCode::kInvalidArgument, ORT_INVALID_ARGUMENT);
CHECK_VALUE(ErrorCode::kNotImplemented, ORT_NOT_IMPLEMENTED);
CHECK_VALUE(Severity::kVerbose, ORT_LOGGING_LEVEL_VERBOSE);
CHECK_VALUE(ElementType::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
CHECK_VALUE(ElementType::kUInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
CHECK_VALUE(ElementType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
CHECK_VALUE(ElementType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
CHECK_VALUE(ElementType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
CHECK_VALUE(ElementType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
CHECK_VALUE(ElementType::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
CHECK_VALUE(ElementType::kFloat64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
CHECK_VALUE(ElementType::kBFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16);
