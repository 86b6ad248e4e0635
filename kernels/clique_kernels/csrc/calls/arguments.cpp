#include "calls/arguments.h"

#include <algorithm>
#include <string>

namespace clique {

i64 read_integer(const char* name, nb::handle value) {
  if (PyBool_Check(value.ptr()) || !PyIndex_Check(value.ptr()))
    refuse(PyExc_TypeError, "{} must be an integer, got {!r}", name, value);
  int overflow = 0;
  const i64 number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  if (overflow) refuse(PyExc_ValueError, "{} must fit in 64 bits, got {}", name, value);
  return number;
}

u32 read_rank(const char* name, nb::handle value, u32 size) {
  const i64 number = read_integer(name, value);
  if (number < 0 || number >= size)
    refuse(PyExc_ValueError, "{} must be a rank from 0 to {}, got {}", name, size - 1, number);
  return number;
}

u64 read_tag(nb::handle value) {
  const i64 number = read_integer("tag", value);
  if (number < 0) refuse(PyExc_ValueError, "tag must not be negative, got {}", number);
  return number;
}

std::vector<u64> read_lengths(const char* name, nb::handle given) {
  const bool is_array = !PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr()) && nb::hasattr(given, "tolist");
  const nb::object values = is_array ? given.attr("tolist")() : nb::borrow(given);
  if (!Py_TYPE(values.ptr())->tp_iter || PyUnicode_Check(values.ptr()))
    refuse(PyExc_TypeError, "{} must be a sequence of integers, got {!r}", name, values);
  const std::string each = std::string("each of ") + name;
  std::vector<u64> lengths;
  for (const nb::handle value : values) {
    const i64 length = read_integer(each.c_str(), value);
    if (length < 0) refuse(PyExc_ValueError, "{} must not be negative, got {}", name, values);
    lengths.push_back(length);
  }
  return lengths;
}

}  // namespace clique
