// What a node says about itself while its model loads.
#pragma once

#include <optional>
#include <string>

#include "hosts/onnxruntime/abi.h"
#include "kvx/tensor.h"

namespace kvx::ort {

class Node {
 public:
  Node(const abi::Api* api, const abi::KernelInfo* info, int release)
      : api_(api), info_(info), release_(release) {}

  // The minor number of the runtime's release: 32 for 1.32.
  int release() const { return release_; }
  std::string name() const;

  // Each returns nothing if the node lacks the attribute.
  std::optional<int64_t> integer(const char* attribute) const;
  std::optional<float> real(const char* attribute) const;
  std::optional<std::string> string(const char* attribute) const;
  // Returns a positive number of heads, or 0 if the node lacks the attribute.
  int64_t heads(const char* attribute) const;
  // Returns the softcap, if it is on.
  std::optional<double> softcap() const;

  // The counts include the places that are left empty.
  size_t input_count() const;
  size_t output_count() const;
  bool has_input(size_t index) const;
  bool has_output(size_t index) const;
  DType input_type(size_t index) const;
  DType output_type(size_t index) const;

  // Refuses the node unless the input is float32 or float16, and returns which it is.
  DType float_input_type(size_t index, const char* name) const;

 private:
  // Releases `type`.
  DType take_element_type(abi::TypeInfo* type) const;

  const abi::Api* api_;
  const abi::KernelInfo* info_;
  int release_;
};

}  // namespace kvx::ort
