#include "bindings/buffer.h"

#include "bindings/array.h"
#include "bindings/unawaited.h"

namespace kvx::python {
namespace {

// Returns the `struct` module's code for a type, or null if it has none.
const char* buffer_format(DType dtype) {
  constexpr std::pair<DType, const char*> kCodes[] = {
      {kFloat32, "f"},
      {kFloat16, "e"},
      {kFloat64, "d"},
      {kBool, "?"},
      {kInt8, "b"},
      {{kDLInt, 16}, "h"},
      {kInt32, "i"},
      {{kDLInt, 64}, sizeof(long) == 8 ? "l" : "q"},
      {kUInt8, "B"},
      {{kDLUInt, 16}, "H"},
      {{kDLUInt, 32}, "I"},
      {{kDLUInt, 64}, sizeof(long) == 8 ? "L" : "Q"},
      {{kDLComplex, 64}, "Zf"},
      {{kDLComplex, 128}, "Zd"}};
  for (const auto& [known, code] : kCodes) {
    if (known == dtype) return code;
  }
  return nullptr;
}

bool asks_for(int flags, int request) { return (flags & request) == request; }

bool has_order_asked_for(const Py_buffer* view, int flags) {
  if (asks_for(flags, PyBUF_F_CONTIGUOUS)) return PyBuffer_IsContiguous(view, 'F');
  if (asks_for(flags, PyBUF_ANY_CONTIGUOUS)) return PyBuffer_IsContiguous(view, 'A');
  // A consumer that takes no strides assumes row-major order.
  const bool needs_row_major =
      asks_for(flags, PyBUF_C_CONTIGUOUS) || !asks_for(flags, PyBUF_STRIDES);
  return !needs_row_major || PyBuffer_IsContiguous(view, 'C');
}

int refuse_buffer(const char* reason) {
  PyErr_SetString(PyExc_BufferError, reason);
  return -1;
}

}  // namespace

int get_buffer(PyObject* array, Py_buffer* view, int flags) {
  if (!nb::inst_ready(array)) return refuse_buffer("the array is not initialized");
  // An array's place in its buffer was checked when it was made, so this does not throw.
  const std::optional<Tensor> on_host = host_view(nb::inst_ptr<Array>(array)->tensor);
  if (!on_host) return refuse_buffer("the array is in the GPU's own memory");
  const bool is_on_gpu = !is_host(nb::inst_ptr<Array>(array)->tensor.device);
  try {
    if (is_on_gpu && !unawaited_calls_succeed()) {
      return refuse_buffer("the GPU has failed, and kvx.metal.synchronize() raises why");
    }
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
    return -1;
  }
  const Tensor& tensor = *on_host;
  const char* const format = buffer_format(tensor.dtype);
  if (!format) return refuse_buffer("the buffer protocol has no code for this array's dtype");
  if (asks_for(flags, PyBUF_WRITABLE) && tensor.read_only) {
    return refuse_buffer("the array is read-only");
  }

  // One allocation holds the shape and then the strides, until release_buffer.
  Py_ssize_t* const shape = PyMem_New(Py_ssize_t, 2 * tensor.ndim);
  if (!shape) {
    PyErr_NoMemory();
    return -1;
  }
  Py_ssize_t* const strides = shape + tensor.ndim;
  const int64_t item_bytes = tensor.dtype.bytes();
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    shape[axis] = tensor.shape[axis];
    strides[axis] = tensor.strides[axis] * item_bytes;
  }
  // An empty array may have no data, but its buffer still needs an address.
  void* const address = tensor.data ? static_cast<void*>(tensor.bytes()) : shape;
  *view = {.buf = address,
           .len = tensor.size() * item_bytes,
           .itemsize = item_bytes,
           .readonly = tensor.read_only,
           .ndim = tensor.ndim,
           .format = asks_for(flags, PyBUF_FORMAT) ? const_cast<char*>(format) : nullptr,
           .shape = shape,
           .strides = strides,
           .internal = shape};
  if (!has_order_asked_for(view, flags)) {
    PyMem_Free(shape);
    return refuse_buffer("the array is not contiguous");
  }
  if (!asks_for(flags, PyBUF_STRIDES)) view->strides = nullptr;
  if (!asks_for(flags, PyBUF_ND)) {
    view->shape = nullptr;
    view->ndim = 1;
  }
  view->obj = Py_NewRef(array);
  return 0;
}

void release_buffer(PyObject*, Py_buffer* view) { PyMem_Free(view->internal); }

}  // namespace kvx::python
