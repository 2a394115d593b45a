// Compiles only if kvx's declarations agree with XLA's real header.
#include "bindings/xla_abi.h"

#include "xla/ffi/api/c_api.h"

using namespace kvx::xla;

#define SAME_FIELD(Ours, field, Real, real_field)                               \
  static_assert(offsetof(Ours, field) == offsetof(XLA_FFI_##Real, real_field)); \
  static_assert(sizeof(Ours::field) == sizeof(XLA_FFI_##Real::real_field))
#define SAME_VALUE(ours, real) static_assert(static_cast<int>(ours) == XLA_FFI_##real)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);

SAME_FIELD(Header, extension, CallFrame, extension_start);
SAME_FIELD(Extension, type, Extension_Base, type);
SAME_FIELD(Version, major, Api_Version, major_version);
SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(MetadataExtension, metadata, Metadata_Extension, metadata);
SAME_FIELD(NewError, message, Error_Create_Args, message);
SAME_FIELD(NewError, code, Error_Create_Args, errc);
SAME_FIELD(Api, make_error, Api, XLA_FFI_Error_Create);
SAME_FIELD(Buffer, dtype, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, ndim, Buffer, rank);
SAME_FIELD(Buffer, shape, Buffer, dims);
SAME_FIELD(Buffers, count, Args, size);
SAME_FIELD(Buffers, buffers, Args, args);
SAME_FIELD(Buffers, buffers, Rets, rets);
SAME_FIELD(Text, size, ByteSpan, len);
SAME_FIELD(Scalar, value, Scalar, value);
SAME_FIELD(Attributes, count, Attrs, size);
SAME_FIELD(Attributes, types, Attrs, types);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, values, Attrs, attrs);
SAME_FIELD(CallFrame, api, CallFrame, api);
SAME_FIELD(CallFrame, stage, CallFrame, stage);
SAME_FIELD(CallFrame, operands, CallFrame, args);
SAME_FIELD(CallFrame, results, CallFrame, rets);
SAME_FIELD(CallFrame, attributes, CallFrame, attrs);

SAME_VALUE(ExtensionType::kMetadata, Extension_Metadata);
SAME_VALUE(Stage::kExecute, ExecutionStage_EXECUTE);
SAME_VALUE(AttributeType::kScalar, AttrType_SCALAR);
SAME_VALUE(AttributeType::kString, AttrType_STRING);
SAME_VALUE(ErrorCode::kInvalidArgument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(ErrorCode::kResourceExhausted, Error_Code_RESOURCE_EXHAUSTED);
SAME_VALUE(ErrorCode::kOutOfRange, Error_Code_OUT_OF_RANGE);
SAME_VALUE(ErrorCode::kInternal, Error_Code_INTERNAL);
SAME_VALUE(DataType::kBool, DataType_PRED);
SAME_VALUE(DataType::kInt8, DataType_S8);
SAME_VALUE(DataType::kInt32, DataType_S32);
SAME_VALUE(DataType::kInt64, DataType_S64);
SAME_VALUE(DataType::kUInt8, DataType_U8);
SAME_VALUE(DataType::kUInt32, DataType_U32);
SAME_VALUE(DataType::kFloat16, DataType_F16);
SAME_VALUE(DataType::kFloat32, DataType_F32);
SAME_VALUE(DataType::kFloat64, DataType_F64);
SAME_VALUE(DataType::kBFloat16, DataType_BF16);
SAME_VALUE(DataType::kFloat8, DataType_F8E4M3FN);
