#include "hosts/onnxruntime/node.h"

#include <memory>

#include "hosts/onnxruntime/errors.h"
#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {
namespace {

// Calls an abi::TextGetter. Returns nothing if it has no such text.
template <class Getter, class... Arguments>
std::optional<std::string> get_text(const abi::Api* api, Getter getter, Arguments... arguments) {
  size_t size = 0;
  if (!succeeded(api, getter(api, arguments..., nullptr, &size))) return {};
  std::string buffer(size, '\0');
  check(api, getter(api, arguments..., buffer.data(), &size));
  return buffer.c_str();
}

}  // namespace

std::string Node::name() const {
  return get_text(api_, abi::KernelInfo_GetNodeName, info_).value_or("");
}

std::optional<int64_t> Node::integer(const char* attribute) const {
  int64_t value = 0;
  if (!succeeded(api_, abi::KernelInfoGetAttribute_int64(api_, info_, attribute, &value)))
    return {};
  return value;
}

std::optional<float> Node::real(const char* attribute) const {
  float value = 0;
  if (!succeeded(api_, abi::KernelInfoGetAttribute_float(api_, info_, attribute, &value)))
    return {};
  return value;
}

std::optional<std::string> Node::string(const char* attribute) const {
  return get_text(api_, abi::KernelInfoGetAttribute_string, info_, attribute);
}

int64_t Node::heads(const char* attribute) const {
  const std::optional<int64_t> count = integer(attribute);
  if (count && (*count < 1 || *count > INT32_MAX)) {
    fail(attribute, " is ", *count, " but must be from 1 to ", INT32_MAX, ".");
  }
  return count.value_or(0);
}

std::optional<double> Node::softcap() const {
  const float cap = real("softcap").value_or(0);
  if (cap == 0) return {};
  if (!(cap >= 1e-30 && cap <= 1e30)) refuse("softcap=", cap);
  return cap;
}

size_t Node::input_count() const {
  size_t count = 0;
  check(api_, abi::KernelInfo_GetInputCount(api_, info_, &count));
  return count;
}

size_t Node::output_count() const {
  size_t count = 0;
  check(api_, abi::KernelInfo_GetOutputCount(api_, info_, &count));
  return count;
}

bool Node::has_input(size_t index) const {
  if (index >= input_count()) return false;
  return !get_text(api_, abi::KernelInfo_GetInputName, info_, index).value().empty();
}

bool Node::has_output(size_t index) const {
  if (index >= output_count()) return false;
  return !get_text(api_, abi::KernelInfo_GetOutputName, info_, index).value().empty();
}

DType Node::input_type(size_t index) const {
  abi::TypeInfo* type = nullptr;
  check(api_, abi::KernelInfo_GetInputTypeInfo(api_, info_, index, &type));
  return take_element_type(type);
}

DType Node::output_type(size_t index) const {
  abi::TypeInfo* type = nullptr;
  check(api_, abi::KernelInfo_GetOutputTypeInfo(api_, info_, index, &type));
  return take_element_type(type);
}

DType Node::float_input_type(size_t index, const char* name) const {
  const DType type = input_type(index);
  if (type != kFloat32 && type != kFloat16) refuse(name, " of type ", type.name());
  return type;
}

DType Node::take_element_type(abi::TypeInfo* type) const {
  const auto release = [&](abi::TypeInfo* owned) { abi::ReleaseTypeInfo(api_, owned); };
  const std::unique_ptr<abi::TypeInfo, decltype(release)> owner(type, release);
  const abi::TensorInfo* tensor = nullptr;
  check(api_, abi::CastTypeInfoToTensorInfo(api_, type, &tensor));
  if (!tensor) refuse("an argument that is not a tensor");
  return element_type(api_, tensor);
}

}  // namespace kvx::ort
