#include "bindings/xla_call.h"

#include <algorithm>

#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::python {
namespace {

DType dtype_of(const char* operation, std::string_view name, xla::DataType dtype) {
  using enum xla::DataType;
  constexpr std::pair<xla::DataType, DType> kTypes[] = {
      {kBool, kvx::kBool},       {kInt8, kvx::kInt8},         {kInt32, kvx::kInt32},
      {kInt64, kvx::kInt64},     {kUInt8, kvx::kUInt8},       {kUInt32, {kDLUInt, 32}},
      {kFloat16, kvx::kFloat16}, {kFloat32, kvx::kFloat32},   {kFloat64, kvx::kFloat64},
      {kFloat8, kvx::kFloat8},   {kBFloat16, kvx::kBFloat16},
  };
  for (const auto& [known, own] : kTypes) {
    if (known == dtype) return own;
  }
  fail<TypeError>(operation, ": ", name, " has a dtype that kvx does not take. Cast it to ",
                  "float32, or to int32 if it holds indices.");
}

xla::Error* make_error(const xla::CallFrame& frame, xla::ErrorCode code, const char* message) {
  xla::NewError error{{sizeof error, nullptr}, message, code};
  return frame.api->make_error(&error);
}

bool answers_question(const xla::CallFrame& frame) {
  xla::Extension* const extension = frame.header.extension;
  if (!extension || extension->type != xla::ExtensionType::kMetadata) return false;
  xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
  metadata.version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, xla::kMinorVersion};
  metadata.traits = 0;
  return true;
}

}  // namespace

xla::Error* XlaCall::run(const char* operation, xla::CallFrame* frame,
                         void (*body)(const XlaCall&)) {
  if (answers_question(*frame) || frame->stage != xla::Stage::kExecute) return nullptr;
  try {
    body(XlaCall(operation, *frame));
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return make_error(*frame, xla::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::out_of_range& error) {
    return make_error(*frame, xla::ErrorCode::kOutOfRange, error.what());
  } catch (const CacheFullError& error) {
    return make_error(*frame, xla::ErrorCode::kResourceExhausted, error.what());
  } catch (const std::exception& error) {
    return make_error(*frame, xla::ErrorCode::kInternal, error.what());
  }
}

XlaCall::XlaCall(const char* operation, const xla::CallFrame& frame)
    : operation_(operation), attributes_(frame.attributes) {
  std::string_view names = text("tensors").value_or("");
  tensors_.reserve(frame.operands.count + frame.results.count);
  add_tensors(frame.operands, names);
  add_tensors(frame.results, names);
}

// Takes one of the names, which spaces separate, for each buffer.
void XlaCall::add_tensors(const xla::Buffers& buffers, std::string_view& names) {
  for (int64_t i = 0; i < buffers.count; ++i) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const xla::Buffer& buffer = *buffers.buffers[i];
    const DType dtype = dtype_of(operation_, name, buffer.dtype);
    const DLTensor described{.data = buffer.data,
                             .device = kHost,
                             .ndim = static_cast<int32_t>(buffer.ndim),
                             .dtype = {dtype.code, dtype.bits, /*lanes=*/1},
                             .shape = buffer.shape};
    tensors_.emplace_back(name, Tensor(described));
  }
}

const Tensor* XlaCall::find_tensor(std::string_view name) const {
  for (const auto& [own_name, tensor] : tensors_) {
    if (own_name == name) return &tensor;
  }
  return nullptr;
}

const Tensor& XlaCall::tensor(std::string_view name) const {
  const Tensor* const found = find_tensor(name);
  if (!found) fail(operation_, ": ", name, " is None, but must be an array.");
  return *found;
}

const void* XlaCall::find_attribute(std::string_view name, xla::AttributeType type) const {
  for (int64_t i = 0; i < attributes_.count; ++i) {
    const std::string_view own_name(attributes_.names[i]->bytes, attributes_.names[i]->size);
    if (own_name == name && attributes_.types[i] == type) return attributes_.values[i];
  }
  return nullptr;
}

template <class Value>
std::optional<Value> XlaCall::scalar(std::string_view name, xla::DataType dtype) const {
  const auto* const found =
      static_cast<const xla::Scalar*>(find_attribute(name, xla::AttributeType::kScalar));
  if (!found) return std::nullopt;
  if (found->dtype != dtype) fail<TypeError>(operation_, ": ", name, " has the wrong type.");
  return *static_cast<const Value*>(found->value);
}

std::optional<int64_t> XlaCall::integer(std::string_view name) const {
  return scalar<int64_t>(name, xla::DataType::kInt64);
}

std::optional<double> XlaCall::number(std::string_view name) const {
  return scalar<double>(name, xla::DataType::kFloat64);
}

std::optional<std::string_view> XlaCall::text(std::string_view name) const {
  const auto* const found =
      static_cast<const xla::Text*>(find_attribute(name, xla::AttributeType::kString));
  if (!found) return std::nullopt;
  return std::string_view(found->bytes, found->size);
}

}  // namespace kvx::python
