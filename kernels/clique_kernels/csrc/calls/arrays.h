// Where an array argument's elements are. Contiguous arrays of NumPy, torch and CuPy are read here.
// For all others, and to say what is wrong with any, `_arrays` makes a `View`.
#pragma once

#include <optional>
#include <span>

#include "layout.h"
#include "core/objects.h"

namespace clique {

// A function of `_engine/glue.py`, which does in Python what is rare or is policy.
nb::object glue(const char* name);
void set_glue(nb::object module);

// An element type, by the identity of NumPy's or torch's object for it; or an op, by its name.
void register_name(nb::handle dtype_or_op, u8 code, u32 itemsize);
u8 find_op(nb::handle name);

// `allocate(like, shape)` makes an array, and `current_stream(device)` gives a stream's handle.
void register_array_type(nb::handle type, bool is_tensor, nb::object allocate, nb::object current_stream);

struct Library;

class Array {
 public:
  static constexpr size_t kMostAxes = 64;
  using Shape = std::span<const i64>;

  Array() {}
  Array(const Array&) = delete;
  void read(nb::handle array);

  explicit operator bool() const { return object.is_valid(); }
  Shape shape() const { return {shape_, axes_}; }
  Shape row_shape() const { return shape().subspan(axes_ > 0); }
  u64 row_count() const;  // of elements
  u64 bytes() const { return count * itemsize; }
  bool on_gpu() const { return device >= 0; }

  nb::handle view() const;
  nb::handle keeper() const { return view_.is_valid() ? view_ : object; }  // of its memory
  nb::object stream_finder() const;  // takes the device, and gives its library's current stream
  u64 current_stream() const { return nb::cast<u64>(stream_finder()(device)); }

  // A new array on the same device: of the same library, or else NumPy's or CuPy's.
  nb::object allocate(Shape shape) const;
  void require_writable(const char* name) const;
  bool overlaps(const Array& other) const;
  bool same_elements(const Array& other) const;

  nb::object object;
  u64 address = 0, count = 1, itemsize = 0;
  u8 dtype = DType::NONE;
  u64 digest = 0;  // of a type that is OTHER
  int device = -1;
  bool contiguous = true;
  bool packed = true;           // contiguous, and with no gaps between a record's fields
  std::optional<u64> producer;  // a stream that may still be writing it

 private:
  bool read_numpy();
  bool read_tensor();
  bool read_cupy();
  bool read_type(nb::handle type);
  bool read_shape(nb::handle lengths);
  void read_view();

  mutable nb::object view_;
  const Library* library_ = nullptr;
  bool plainly_writable_ = true;
  size_t axes_ = 0;
  i64 shape_[kMostAxes];
};

nb::tuple to_tuple(Array::Shape shape);

}  // namespace clique
