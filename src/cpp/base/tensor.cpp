#include "kvx/tensor.h"

#include <algorithm>

#include "base/message.h"

namespace kvx {
namespace {

void set_shape(Tensor& tensor, const int64_t* sizes, int64_t axes) {
  if (axes < 0 || axes > Tensor::kMaxAxes) {
    fail("a tensor has ", axes, " axes, but kvx takes at most ", Tensor::kMaxAxes,
         ". Merge some with reshape.");
  }
  tensor.ndim = static_cast<int>(axes);
  std::copy_n(sizes, axes, tensor.shape.begin());
  int64_t elements = 1;
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t factor = std::max<int64_t>(sizes[axis], 1);
    const bool overflows = __builtin_mul_overflow(elements, factor, &elements);
    if (sizes[axis] < 0 || overflows) {
      fail("a tensor has the impossible shape ", shape_text(tensor), ".");
    }
  }
  tensor.set_row_major_strides();
}

}  // namespace

std::string DType::name() const {
  const int width = bits;
  switch (code) {
    case kDLInt:
      return text("int", width);
    case kDLUInt:
      return text("uint", width);
    case kDLFloat:
      return text("float", width);
    case kDLBfloat:
      return text("bfloat", width);
    case kDLComplex:
      return text("complex", width);
    case kDLBool:
      return "bool";
    case kDLFloat8_e4m3fn:
      return "float8_e4m3fn";
    case kDLFloat8_e5m2:
      return "float8_e5m2";
    default:
      return text("dlpack", static_cast<int>(code), "_", width);
  }
}

Tensor::Tensor(void* memory, DType type, std::initializer_list<int64_t> sizes)
    : data(memory), dtype(type) {
  set_shape(*this, sizes.begin(), sizes.size());
}

Tensor::Tensor(const DLTensor& tensor)
    : data(tensor.data),
      byte_offset(static_cast<int64_t>(tensor.byte_offset)),
      device(tensor.device),
      dtype{tensor.dtype.code, tensor.dtype.bits} {
  if (tensor.dtype.lanes != 1 || dtype.bits == 0 || dtype.bits % 8 != 0) {
    fail<TypeError>("a tensor has packed elements (", tensor.dtype.lanes, " x ", dtype.name(),
                    "), but kvx takes whole bytes. View it as uint8.");
  }
  set_shape(*this, tensor.shape, tensor.ndim);
  if (tensor.strides) std::copy_n(tensor.strides, ndim, strides.begin());
  // Pinned memory is ordinary host memory to its readers.
  if (device.device_type == kDLCUDAHost || device.device_type == kDLROCMHost) device = {kDLCPU, 0};
  if (device.device_type == kDLCUDAManaged) device.device_type = kDLCUDA;
}

int64_t Tensor::size() const {
  int64_t elements = 1;
  for (int axis = 0; axis < ndim; ++axis) elements *= shape[axis];
  return elements;
}

void Tensor::set_row_major_strides() {
  int64_t stride = 1;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
}

void Tensor::swap_axes(int a, int b) {
  if (std::min(a, b) < 0 || std::max(a, b) >= ndim) {
    fail("a tensor of shape ", shape_text(*this), " has no axes ", a, " and ", b, " to swap.");
  }
  std::swap(shape[a], shape[b]);
  std::swap(strides[a], strides[b]);
}

}  // namespace kvx
