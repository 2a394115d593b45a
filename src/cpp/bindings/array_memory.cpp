// The views and the new memory from which python/kvx/_array builds the methods of kvx.Array.
#include <algorithm>

#include "base/message.h"
#include "bindings/parts.h"

namespace kvx::python {
namespace {

using Sizes = std::vector<int64_t>;

Tensor described(Sizes shape, DType dtype) {
  return Tensor(DLTensor{.device = kHost,
                         .ndim = static_cast<int32_t>(shape.size()),
                         .dtype = {dtype.code, dtype.bits, /*lanes=*/1},
                         .shape = shape.data()});
}

// The strides and the offset are in elements. They must stay within the array.
Array view_of_array(Array array, const Sizes& shape, const Sizes& strides, int64_t offset) {
  Tensor& tensor = array.tensor;
  const Tensor checked = described(shape, tensor.dtype);
  tensor.ndim = checked.ndim;
  tensor.shape = checked.shape;
  if (tensor.size() == 0) {
    tensor.set_row_major_strides();
    return array;
  }
  std::copy_n(strides.begin(), std::min(strides.size(), shape.size()), tensor.strides.begin());
  tensor.byte_offset += offset * tensor.dtype.bytes();
  return array;
}

Array make_array(const char* operation, const Sizes& shape, uint8_t dlpack_code, uint8_t bits,
                 std::string_view device, bool is_zeroed) {
  Tensor like = described(shape, {dlpack_code, bits});
  like.device = parse_device(device);
  return Array(Call(operation, like.device).run([&] {
    const Tensor made = allocate_like(like);
    if (is_zeroed) get_device(like.device).fill(made, 0);
    return made;
  }));
}

}  // namespace

void bind_array_memory(nb::module_& module) {
  module.def("make_array", make_array);
  module.def("view_of_array", view_of_array);
  module.def("copy_of_array", [](nb::handle_t<Array> array) {
    return move_array(array, nb::cast<const Array&>(array).tensor.device, /*must_copy=*/true);
  });
  module.def("element_strides", [](const Array& array) {
    const auto first = array.tensor.strides.begin();
    return Sizes(first, first + array.tensor.ndim);
  });
  module.def("element_bytes", [](const Array& array) { return array.tensor.dtype.bytes(); });
  module.def("is_addressable",
             [](const Array& array) { return host_view(array.tensor).has_value(); });
  module.def("is_writable",
             [](const Array& array) { return !array.tensor.read_only && !array.is_copy; });
}

}  // namespace kvx::python
