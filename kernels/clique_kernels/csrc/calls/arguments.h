// Reads single arguments. Each function raises TypeError or ValueError, and says what is wrong.
#pragma once

#include <vector>

#include "layout.h"
#include "core/objects.h"

namespace clique {

// `text` is a format of Python's.
template <class... Values>
[[noreturn]] void refuse(PyObject* type, const char* text, Values&&... values) {
  PyErr_SetObject(type, nb::str(text).format(values...).ptr());
  throw nb::python_error();
}

i64 read_integer(const char* name, nb::handle value);
u32 read_rank(const char* name, nb::handle value, u32 size);
u64 read_tag(nb::handle value);
std::vector<u64> read_lengths(const char* name, nb::handle values);

}  // namespace clique
