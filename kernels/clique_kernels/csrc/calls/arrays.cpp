#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include "calls/arrays.h"

#include <numpy/arrayobject.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "calls/arguments.h"

namespace clique {

// Like the names below, these are never freed: they would be after the interpreter has gone.
struct Library {
  PyObject* type;
  bool is_tensor;
  nb::handle allocate, current_stream;
};

namespace {

struct Name {
  PyObject* object;
  u8 code;
  u32 itemsize;
};

nb::handle glue_module;
std::vector<Name> dtype_names, op_names;
std::deque<Library> libraries;

// An attribute's name, which is made once.
template <size_t N>
struct Literal {
  constexpr Literal(const char (&given)[N]) { std::copy_n(given, N, text); }
  char text[N];
};

template <Literal name>
PyObject* interned() {
  static PyObject* const made = PyUnicode_InternFromString(name.text);
  return made;
}

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

template <Literal name>
nb::object get(nb::handle object) {
  return checked(PyObject_GetAttr(object.ptr(), interned<name>()));
}

template <Literal name>
nb::object call(nb::handle object) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), interned<name>()));
}

bool is_true(nb::handle value) { return value.is(Py_True); }

}  // namespace

nb::object glue(const char* name) { return glue_module.attr(name); }

void set_glue(nb::object module) { glue_module = module.release(); }

void register_name(nb::handle dtype_or_op, u8 code, u32 itemsize) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  auto& names = PyUnicode_Check(dtype_or_op.ptr()) ? op_names : dtype_names;
  names.push_back({dtype_or_op.inc_ref().ptr(), code, itemsize});
}

u8 find_op(nb::handle op) {
  for (const Name& name : op_names)
    if (name.object == op.ptr()) return name.code;
  for (const Name& name : op_names)
    if (PyUnicode_Check(op.ptr()) && !PyUnicode_Compare(name.object, op.ptr())) return name.code;
  return Op::NONE;
}

void register_array_type(nb::handle type, bool is_tensor, nb::object allocate, nb::object current_stream) {
  libraries.push_back({type.inc_ref().ptr(), is_tensor, allocate.release(), current_stream.release()});
}

void Array::read(nb::handle array) {
  object = nb::borrow(array);
  if (PyArray_CheckExact(array.ptr())) {
    if (read_numpy()) return;
  } else {
    for (const Library& library : libraries)
      if (library.type == array.type().ptr()) library_ = &library;
    try {
      if (library_ && (library_->is_tensor ? read_tensor() : read_cupy())) return;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
  }
  library_ = nullptr;
  read_view();
}

bool Array::read_numpy() {
  PyArrayObject* const array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_IS_C_CONTIGUOUS(array) || !read_type(reinterpret_cast<PyObject*>(PyArray_DESCR(array))))
    return false;
  axes_ = PyArray_NDIM(array);
  for (size_t axis = 0; axis < axes_; ++axis) count *= shape_[axis] = PyArray_DIM(array, axis);
  address = reinterpret_cast<u64>(PyArray_DATA(array));
  plainly_writable_ = PyArray_ISWRITEABLE(array);
  return true;
}

bool Array::read_tensor() {
  if (!read_type(get<"dtype">(object)) || !is_true(call<"is_contiguous">(object))) return false;
  const bool is_complex = dtype == DType::COMPLEX64 || dtype == DType::COMPLEX128;
  if (is_true(call<"is_neg">(object)) || (is_complex && is_true(call<"is_conj">(object)))) return false;
  device = nb::cast<int>(call<"get_device">(object));
  if (!is_true(on_gpu() ? get<"is_cuda">(object) : get<"is_cpu">(object))) return false;
  if (!read_shape(get<"shape">(object))) return false;
  address = nb::cast<u64>(call<"data_ptr">(object));
  const nb::object storage = call<"untyped_storage">(object);
  const u64 start = nb::cast<u64>(call<"data_ptr">(storage));
  return start && address + bytes() <= start + nb::cast<u64>(call<"nbytes">(storage));
}

bool Array::read_cupy() {
  if (!read_type(get<"dtype">(object)) || !is_true(get<"c_contiguous">(get<"flags">(object)))) return false;
  const nb::object data = get<"data">(object);
  address = nb::cast<u64>(get<"ptr">(data));
  device = nb::cast<int>(get<"device_id">(data));
  return read_shape(get<"shape">(object));
}

bool Array::read_type(nb::handle type) {
  for (const Name& name : dtype_names)
    if (name.object == type.ptr()) return dtype = name.code, itemsize = name.itemsize, true;
  return false;
}

bool Array::read_shape(nb::handle lengths) {
  if (!PyTuple_Check(lengths.ptr()) || (axes_ = PyTuple_GET_SIZE(lengths.ptr())) > kMostAxes) return false;
  count = 1;
  for (size_t axis = 0; axis < axes_; ++axis) {
    i64& length = shape_[axis];
    if (!nb::try_cast(nb::handle(PyTuple_GET_ITEM(lengths.ptr(), axis)), length)) return false;
    count *= length;
  }
  return true;
}

void Array::read_view() {
  const nb::tuple fields = nb::cast<nb::tuple>(glue("fields")(object));
  view_ = fields[0];
  if (!read_shape(fields[1])) refuse(PyExc_ValueError, "an array may have at most {} axes", kMostAxes);
  address = nb::cast<u64>(fields[2]), itemsize = nb::cast<u64>(fields[3]);
  dtype = nb::cast<u8>(fields[4]), digest = nb::cast<u64>(fields[5]);
  device = nb::cast<int>(fields[6]), contiguous = nb::cast<bool>(fields[7]);
  packed = contiguous && !nb::cast<bool>(fields[8]);
  if (!fields[9].is_none()) producer = nb::cast<u64>(fields[9]);
  plainly_writable_ = false;
}

u64 Array::row_count() const {
  u64 elements = 1;
  for (const i64 length : row_shape()) elements *= length;
  return elements;
}

nb::handle Array::view() const {
  if (!view_.is_valid()) view_ = glue("view")(object);
  return view_;
}

nb::object Array::stream_finder() const {
  return library_ ? nb::borrow(library_->current_stream) : view().attr("current_stream");
}

nb::object Array::allocate(Shape shape) const {
  if (library_) return library_->allocate(object, to_tuple(shape));
  if (!PyArray_CheckExact(object.ptr())) return view().attr("allocate")(to_tuple(shape));
  PyArray_Descr* const type = PyArray_DESCR(reinterpret_cast<PyArrayObject*>(object.ptr()));
  Py_INCREF(type);
  npy_intp lengths[kMostAxes];
  std::ranges::copy(shape, lengths);
  return checked(PyArray_Empty(shape.size(), lengths, type, 0));
}

void Array::require_writable(const char* name) const {
  if (!plainly_writable_) glue("writable")(view(), name);
}

bool Array::overlaps(const Array& other) const {
  if (!bytes() || !other.bytes()) return false;
  if (!packed || !other.packed) return nb::cast<bool>(view().attr("overlaps")(other.view()));
  return address < other.address + other.bytes() && other.address < address + bytes();
}

bool Array::same_elements(const Array& other) const {
  if (address != other.address || bytes() != other.bytes()) return false;
  return (packed && other.packed) || nb::cast<bool>(view().attr("same_elements")(other.view()));
}

nb::tuple to_tuple(Array::Shape shape) {
  const nb::tuple made = new_tuple(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    PyTuple_SET_ITEM(made.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  return made;
}

}  // namespace clique
