// The launcher as a Python module: kernel files become functions of torch's tensors.
#include "python.h"

#include <dlfcn.h>
#include <string.h>

const struct Exchange *torch;

static PyObject *raised(void) {
  const char *kind, *message = take_failure(&kind);
  PyObject *type = PyDict_GetItemString(PyEval_GetBuiltins(), kind);
  return PyErr_Format(type ? type : PyExc_RuntimeError, "%s", message);
}

// `state` holds int64s: the entry, the device's type, and then for some of the arguments a view,
// which is -1, or else a rank, a shape and strides. A view from torch costs as much as a small kernel.
static PyObject *call(PyObject *state, PyObject *const *given, Py_ssize_t count) {
  const int64_t *header = (int64_t *)PyBytes_AsString(state), *view = header + 2;
  const int64_t *end = header + PyBytes_Size(state) / sizeof *header;
  Value values[count + 1], result = {VALUE_NONE};
  Tensor tensors[count + 1];
  int device = -1;
  for (Py_ssize_t at = 0; at < count; at++) {
    int64_t rank = view < end ? *view++ : -1;
    if (PyFloat_Check(given[at])) {
      values[at] = (Value){VALUE_FLOAT, .real = PyFloat_AsDouble(given[at])};
    } else if (PyLong_Check(given[at])) {
      values[at] = (Value){VALUE_INT, .integer = PyLong_AsLongLong(given[at])};
      if (PyErr_Occurred()) return NULL;
    } else {
      Tensor *tensor = &tensors[at];
      if (torch->describe(given[at], tensor)) return NULL;
      if (tensor->dtype.code >= TYPE_FIRST_NARROW_FLOAT)  // kernels take fp8 and fp4 as bytes
        tensor->dtype = (Dtype){TYPE_UINT, 8, 1};
      if (rank >= 0) {
        tensor->rank = rank, tensor->shape = view, tensor->strides = view + rank;
        view += 2 * rank;
      }
      if (device < 0 && tensor->device_type == DEVICE_CUDA) device = tensor->device;
      values[at] = (Value){VALUE_TENSOR, .pointer = tensor};
    }
  }
  // Given no tensor of a GPU, a GPU's kernel refuses the call before it needs a context.
  int status = 0, on_gpu = header[1] == DEVICE_CUDA && device >= 0;
  void *stream, *earlier_context = NULL;
  if (on_gpu && torch->current_stream(DEVICE_CUDA, device, &stream)) return NULL;
  Py_BEGIN_ALLOW_THREADS
  if (on_gpu) status = cuda_enter(device, stream, &earlier_context);
  if (!status) status = ((Entry)header[0])(NULL, values, count, &result);
  if (on_gpu) cuda_leave(earlier_context);
  Py_END_ALLOW_THREADS
  if (status) return raised();
  Py_RETURN_NONE;
}

static PyObject *function(PyObject *module, PyObject *state) {
  static PyMethodDef method = {"kernel", (PyCFunction)call, METH_FASTCALL};
  return PyBytes_AsString(state) ? PyCFunction_New(&method, state) : NULL;
}

// `plan` holds a kernel, the places of its inputs among the caller's arguments, and the makers of
// its result and of any scratch memory. The caller's second argument is unused.
static PyObject *call_allocating(PyObject *plan, PyObject *const *given, Py_ssize_t given_count) {
  PyObject *places = PyTuple_GetItem(plan, 1), *result = NULL;
  Py_ssize_t inputs = PyBytes_Size(places), count = inputs + PyTuple_Size(plan) - 2, made = 0;
  const unsigned char *place = (unsigned char *)PyBytes_AsString(places);
  PyObject *operands[count];
  for (; made < count; made++) {
    operands[made] = made < inputs ? PySequence_GetItem(given[0], place[made])
                                   : PyObject_CallNoArgs(PyTuple_GetItem(plan, 2 + made - inputs));
    if (!operands[made]) break;
  }
  if (made == count && (result = call(PyTuple_GetItem(plan, 0), operands, count))) {
    Py_DECREF(result);
    result = Py_NewRef(operands[inputs]);
  }
  while (made--) Py_DECREF(operands[made]);
  return result;
}

static PyObject *allocating(PyObject *module, PyObject *plan) {
  static PyMethodDef method = {"plan", (PyCFunction)call_allocating, METH_FASTCALL};
  return PyCFunction_New(&method, plan);
}

static PyObject *shortcuts(PyObject *module, PyObject *state) {
  static PyMethodDef method = {"dispatch", (PyCFunction)take_shortcut, METH_FASTCALL};
  return PyCFunction_New(&method, state);
}

static PyObject *start(PyObject *module, PyObject *arguments) {
  PyObject *table;
  int device_type;
  if (!PyArg_ParseTuple(arguments, "Oi", &table, &device_type)) return NULL;
  if (!(torch = PyCapsule_GetPointer(table, "dlpack_exchange_api"))) return NULL;
  if (torch->major != 1 || !torch->describe)
    return PyErr_Format(PyExc_OSError, "this torch has DLPack %u, and not 1", torch->major);
  if (device_type == DEVICE_CUDA ? cuda_start() : cpu_start()) return raised();
  Py_RETURN_NONE;
}

// Give a file's handle, and the device code that it carries after a length of eight bytes.
static PyObject *open_file(PyObject *module, PyObject *arguments) {
  const char *path;
  if (!PyArg_ParseTuple(arguments, "y", &path)) return NULL;
  void *handle = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (!handle) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  const char *carried = dlsym(handle, "__tvm_ffi__library_bin");
  uint64_t length = 0;
  if (carried) memcpy(&length, carried, sizeof length);
  return Py_BuildValue("Ky#", (unsigned long long)handle, carried ? carried + sizeof length : "",
                       (Py_ssize_t)length);
}

// Give the address of a file's entry. Neither the file nor its cubin is ever unloaded.
static PyObject *link_file(PyObject *module, PyObject *arguments) {
  unsigned long long handle;
  PyObject *image, *kernels;
  if (!PyArg_ParseTuple(arguments, "KSO!", &handle, &image, &PyList_Type, &kernels)) return NULL;
  void *entry = dlsym((void *)handle, "__tvm_ffi_main");
  if (!entry) return PyErr_Format(PyExc_OSError, "%s", dlerror());
  Cubin *cubin = cuda_cubin(PyBytes_AsString(Py_NewRef(image)));
  for (Py_ssize_t at = 0; at < PyList_Size(kernels); at++) {
    const char *name, *kinds, *launch;
    if (!PyArg_ParseTuple(PyList_GetItem(kernels, at), "sss", &name, &kinds, &launch)) return NULL;
    cuda_add_kernel(cubin, name, kinds, launch);
  }
  link_library((void *)handle, cubin);
  return PyLong_FromVoidPtr(entry);
}

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS},
    {"open_file", open_file, METH_VARARGS},
    {"link_file", link_file, METH_VARARGS},
    {"function", function, METH_O},
    {"allocating", allocating, METH_VARARGS},
    {"shortcuts", shortcuts, METH_VARARGS},
    {NULL},
};

PyMODINIT_FUNC PyInit_launcher(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};
  return PyModule_Create(&definition);
}
