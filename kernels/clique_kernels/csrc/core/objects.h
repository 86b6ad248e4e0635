// Small conversions between Python's objects and ours.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>

namespace clique {

namespace nb = nanobind;

inline nb::tuple new_tuple(size_t length) {
  PyObject* const made = PyTuple_New(length);
  if (!made) throw nb::python_error();
  return nb::steal<nb::tuple>(made);
}

template <class T>
T unpack(nb::bytes packed) {
  T value;
  if (packed.size() != sizeof value) throw nb::value_error("the bytes have the wrong length");
  std::memcpy(&value, packed.data(), sizeof value);
  return value;
}

}  // namespace clique
