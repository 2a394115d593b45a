// One call from a program that XLA has compiled. python/kvx/jax.py describes its arguments.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "bindings/xla_abi.h"
#include "kvx/tensor.h"

namespace kvx::python {

class XlaCall {
 public:
  // Runs `body` for a frame, or answers XLA's questions about the handler. It throws nothing.
  static xla::Error* run(const char* operation, xla::CallFrame* frame,
                         void (*body)(const XlaCall&));

  const char* operation() const { return operation_; }

  // Operands and results have the names of kvx's arguments. This is null for one that is not given.
  const Tensor* find_tensor(std::string_view name) const;
  const Tensor& tensor(std::string_view name) const;

  // These read attributes, and return nothing for one that is not given.
  std::optional<int64_t> integer(std::string_view name) const;
  std::optional<double> number(std::string_view name) const;
  std::optional<std::string_view> text(std::string_view name) const;

 private:
  XlaCall(const char* operation, const xla::CallFrame& frame);

  void add_tensors(const xla::Buffers& buffers, std::string_view& names);
  const void* find_attribute(std::string_view name, xla::AttributeType type) const;
  template <class Value>
  std::optional<Value> scalar(std::string_view name, xla::DataType dtype) const;

  const char* operation_;
  const xla::Attributes& attributes_;
  std::vector<std::pair<std::string_view, Tensor>> tensors_;
};

}  // namespace kvx::python
