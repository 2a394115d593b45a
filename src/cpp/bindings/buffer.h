// Python's buffer protocol for kvx.Array. It is numpy's quickest way to take an array, and unlike
// DLPack, it keeps the array writable in every version of numpy.
#pragma once

#include <Python.h>

namespace kvx::python {

int get_buffer(PyObject* array, Py_buffer* view, int flags);
void release_buffer(PyObject* array, Py_buffer* view);

}  // namespace kvx::python
