// What the parts that know Python share.
#pragma once
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "abi.h"

// DLPack's table of functions, which torch fills. With it, nothing here is built against torch.
extern const struct Exchange {
  uint32_t major, minor;
  void *earlier, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject *tensor, Tensor *out);
  int (*current_stream)(int device_type, int32_t device, void **stream);
} *torch;

// shortcuts.c
PyObject *take_shortcut(PyObject *state, PyObject *const *call, Py_ssize_t count);
