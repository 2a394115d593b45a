// The part of ONNX Runtime's C interface that the plug-in uses. The tests compare it with the real
// header. That interface only ever grows at its end, so these places hold in every later release.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvx::ort::abi {

// ONNX Runtime 1.17 was the first to lend its threads to a custom operator.
inline constexpr uint32_t kVersion = 17;

struct Domain;
struct KernelContext;
struct KernelInfo;
struct Logger;
struct SessionOptions;
struct Status;  // A null status means success.
struct TensorInfo;
struct TypeInfo;
struct Value;

enum class ErrorCode : int { kFail = 1, kInvalidArgument = 2, kNotImplemented = 9 };
enum class Severity : int { kVerbose = 0 };
enum class ElementType : int {
  kFloat32 = 1,
  kUInt8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBFloat16 = 16,
};

// The runtime's table of functions, which is only read through Entry.
struct Api;

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
  const char* (*get_release)();
};

struct CustomOp {
  uint32_t version;
  void* unused_create;
  const char* (*get_name)(const CustomOp*);
  const char* (*get_provider)(const CustomOp*);
  void* unused_input_type;
  size_t (*count_inputs)(const CustomOp*);
  void* unused_output_type;
  size_t (*count_outputs)(const CustomOp*);
  void* unused_compute;
  void (*destroy)(void* kernel);
  void* unused_argument_traits[7];
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, KernelContext*);
  void* unused_shape_inference;
  int (*get_first_opset)(const CustomOp*);
  int (*get_last_opset)(const CustomOp*);
  void* unused_aliasing[4];
};

// A function of the table. It is called with the table, and then with its own arguments.
template <class Result, class... Arguments>
struct Entry {
  size_t place;

  Result operator()(const Api* api, Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api)[place](arguments...);
  }
};

template <class... Arguments>
using Fallible = Entry<Status*, Arguments...>;
// These take a buffer and its size. Given no buffer, they report the size that they need.
template <class... Arguments>
using TextGetter = Fallible<const KernelInfo*, Arguments..., char*, size_t*>;

// The entries keep the runtime's names, so that they can be looked up in its manual.
inline constexpr Entry<Status*, ErrorCode, const char*> CreateStatus{0};
inline constexpr Entry<const char*, const Status*> GetErrorMessage{2};
inline constexpr Fallible<const char*, Domain**> CreateCustomOpDomain{26};
inline constexpr Fallible<Domain*, const CustomOp*> CustomOpDomain_Add{27};
inline constexpr Fallible<SessionOptions*, Domain*> AddCustomOpDomain{28};
inline constexpr Fallible<Value*, void**> GetTensorMutableData{51};
inline constexpr Fallible<const TypeInfo*, const TensorInfo**> CastTypeInfoToTensorInfo{55};
inline constexpr Fallible<const TensorInfo*, ElementType*> GetTensorElementType{60};
inline constexpr Fallible<const TensorInfo*, size_t*> GetDimensionsCount{61};
inline constexpr Fallible<const TensorInfo*, int64_t*, size_t> GetDimensions{62};
inline constexpr Fallible<const Value*, TensorInfo**> GetTensorTypeAndShape{65};
inline constexpr Fallible<const KernelInfo*, const char*, float*> KernelInfoGetAttribute_float{85};
inline constexpr Fallible<const KernelInfo*, const char*, int64_t*> KernelInfoGetAttribute_int64{
    86};
inline constexpr TextGetter<const char*> KernelInfoGetAttribute_string{87};
inline constexpr Fallible<const KernelContext*, size_t*> KernelContext_GetInputCount{88};
inline constexpr Fallible<const KernelContext*, size_t, const Value**> KernelContext_GetInput{90};
inline constexpr Fallible<KernelContext*, size_t, const int64_t*, size_t, Value**>
    KernelContext_GetOutput{91};
inline constexpr Entry<void, Status*> ReleaseStatus{93};
inline constexpr Entry<void, TypeInfo*> ReleaseTypeInfo{98};
inline constexpr Entry<void, TensorInfo*> ReleaseTensorTypeAndShapeInfo{99};
inline constexpr Fallible<const KernelInfo*, size_t*> KernelInfo_GetInputCount{230};
inline constexpr Fallible<const KernelInfo*, size_t*> KernelInfo_GetOutputCount{231};
inline constexpr TextGetter<size_t> KernelInfo_GetInputName{232};
inline constexpr TextGetter<size_t> KernelInfo_GetOutputName{233};
inline constexpr Fallible<const KernelInfo*, size_t, TypeInfo**> KernelInfo_GetInputTypeInfo{234};
inline constexpr Fallible<const KernelInfo*, size_t, TypeInfo**> KernelInfo_GetOutputTypeInfo{235};
inline constexpr TextGetter<> KernelInfo_GetNodeName{244};
inline constexpr Fallible<const KernelContext*, const Logger**> KernelContext_GetLogger{246};
inline constexpr Fallible<const Logger*, Severity, const char*, const char*, int, const char*>
    Logger_LogMessage{247};
inline constexpr Fallible<const Logger*, Severity*> Logger_GetLoggingSeverityLevel{248};
inline constexpr Fallible<const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*>
    KernelContext_ParallelFor{274};

}  // namespace kvx::ort::abi
