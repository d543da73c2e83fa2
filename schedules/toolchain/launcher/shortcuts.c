// From a call to its plan without Python, which would take as long as a small kernel runs.
// runtime/shortcuts.py builds the tuples that are read here, and describes them.
#include "python.h"

enum { OP, ARGUMENTS, OUT, OPTIONS };              // a call
enum { BLOCKERS, PROBES, TABLE, SLOW };            // the state
enum { ABSENT, TENSORS, GUARD, ALIGNMENT, PLAN };  // a shortcut

// The functions that return a truth return 0 for an error too, which the slow way then meets again.
static int is_true(PyObject *result) {
  int truth = result && PyObject_IsTrue(result) == 1;
  Py_XDECREF(result);
  return truth;
}

// `out` follows the arguments.
static PyObject *operand(PyObject *const *call, Py_ssize_t at) {
  return at == PyTuple_Size(call[ARGUMENTS]) ? call[OUT] : PyTuple_GetItem(call[ARGUMENTS], at);
}

static int fits(PyObject *shortcut, PyObject *const *call) {
  PyObject *places = PyTuple_GetItem(shortcut, TENSORS);
  for (const char *at = PyBytes_AsString(PyTuple_GetItem(shortcut, ABSENT)); *at; at++)
    if (operand(call, *at - 1) != Py_None) return 0;
  const char *place = PyBytes_AsString(places);
  PyObject *tensors = PyTuple_New(PyBytes_Size(places));
  int is_like = tensors != NULL;
  for (int at = 0; is_like && place[at]; at++) {
    PyObject *tensor = operand(call, place[at] - 1);
    is_like = tensor && !PyTuple_SetItem(tensors, at, Py_NewRef(tensor));
  }
  is_like = is_like && is_true(PyObject_Call(PyTuple_GetItem(shortcut, GUARD), tensors, NULL));
  long alignment = PyLong_AsLong(PyTuple_GetItem(shortcut, ALIGNMENT));
  for (int at = 0; is_like && alignment > 1 && place[at]; at++) {
    Tensor own;
    is_like = !torch->describe(PyTuple_GetItem(tensors, at), &own) &&
              ((uintptr_t)own.data + own.byte_offset) % alignment == 0;
  }
  Py_XDECREF(tensors);
  return is_like;
}

static PyObject *key_of(PyObject *probes, PyObject *const *call) {
  static PyObject *nbytes, *lead;
  if (!lead) nbytes = PyUnicode_InternFromString("nbytes"), lead = PyUnicode_InternFromString("lead");
  PyObject *at = PyObject_GetAttr(call[OP], lead);
  PyObject *first = at ? PyTuple_GetItem(call[ARGUMENTS], PyLong_AsSsize_t(at)) : NULL;
  Py_XDECREF(at);
  Py_ssize_t count = PyTuple_Size(probes);
  PyObject *key = first ? PyTuple_New(4 + count) : NULL;
  for (Py_ssize_t part = 0; key && part < 4 + count; part++) {
    PyObject *value = part == 0   ? Py_NewRef(call[OP])
                      : part == 1 ? Py_NewRef(call[OPTIONS])
                      : part == 2 ? PyBool_FromLong(call[OUT] == Py_None)
                      : part == 3 ? PyObject_GetAttr(first, nbytes)
                                  : PyObject_CallNoArgs(PyTuple_GetItem(probes, part - 4));
    if (!value || PyTuple_SetItem(key, part, value)) Py_CLEAR(key);
  }
  return key;
}

static PyObject *plan_of(PyObject *state, PyObject *const *call) {
  PyObject *blockers = PyTuple_GetItem(state, BLOCKERS), *plan = NULL;
  for (Py_ssize_t at = 0; at < PyTuple_Size(blockers); at++)
    if (is_true(PyObject_CallNoArgs(PyTuple_GetItem(blockers, at))) || PyErr_Occurred()) return NULL;
  PyObject *key = key_of(PyTuple_GetItem(state, PROBES), call);
  PyObject *known = key ? Py_XNewRef(PyDict_GetItemWithError(PyTuple_GetItem(state, TABLE), key)) : NULL;
  for (Py_ssize_t at = 0; known && !plan && !PyErr_Occurred() && at < PyTuple_Size(known); at++)
    if (fits(PyTuple_GetItem(known, at), call))
      plan = Py_NewRef(PyTuple_GetItem(PyTuple_GetItem(known, at), PLAN));
  Py_XDECREF(known);
  Py_XDECREF(key);
  return plan;
}

PyObject *take_shortcut(PyObject *state, PyObject *const *call, Py_ssize_t count) {
  PyObject *plan = PyTuple_CheckExact(call[ARGUMENTS]) ? plan_of(state, call) : NULL;
  if (!plan) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return PyObject_CallFunctionObjArgs(PyTuple_GetItem(state, SLOW), call[OP], call[ARGUMENTS],
                                        call[OUT], call[OPTIONS], NULL);
  }
  PyObject *result = PyObject_CallFunctionObjArgs(plan, call[ARGUMENTS], call[OUT], NULL);
  Py_DECREF(plan);
  return result;
}
