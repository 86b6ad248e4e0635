// An exiting interpreter ends a daemon thread by unwinding its stack, at any point in Python code.
// The extension's frames would then let go of their objects without the GIL. So the linker sends
// every call into Python through here (`--wrap`), where such a thread sleeps instead.
#include "core/gil.h"

template <class... Values>
static PyObject* call(PyObject* (*function)(Values...), Values... values) {
  PyObject* result = nullptr;
  clique::or_sleep_at_exit([&] { result = function(values...); });
  return result;
}

extern "C" {

decltype(PyObject_VectorcallMethod) __real_PyObject_Vectorcall, __real_PyObject_VectorcallMethod;
decltype(PyObject_GetAttr) __real_PyObject_GetAttr;

PyObject* __wrap_PyObject_Vectorcall(PyObject* function, PyObject* const* given, size_t count, PyObject* keywords) {
  return call(__real_PyObject_Vectorcall, function, given, count, keywords);
}

PyObject* __wrap_PyObject_VectorcallMethod(PyObject* name, PyObject* const* given, size_t count, PyObject* keywords) {
  return call(__real_PyObject_VectorcallMethod, name, given, count, keywords);
}

PyObject* __wrap_PyObject_GetAttr(PyObject* object, PyObject* name) { return call(__real_PyObject_GetAttr, object, name); }

}
