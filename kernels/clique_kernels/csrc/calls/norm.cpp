#include "calls/norm.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>

#include "calls/arguments.h"
#include "simd/loops.h"

namespace clique {
namespace {

float read_float(const char* name, nb::handle value) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
    PyErr_Clear();
    refuse(PyExc_TypeError, "{} must be a number, got {!r}", name, value);
  }
  if (!std::isfinite(float(number))) refuse(PyExc_ValueError, "{} must be finite in float32, got {}", name, value);
  return number;
}

void require_like(const char* name, const Array& array, const Array& x, Array::Shape shape) {
  if (array.dtype != x.dtype)
    refuse(PyExc_TypeError, "{} has type {}, but x has {}", name, array.view().attr("dtype"), x.view().attr("dtype"));
  if (!std::ranges::equal(array.shape(), shape))
    refuse(PyExc_ValueError, "{} has shape {}, but must have {}", name, to_tuple(array.shape()), to_tuple(shape));
}

void copy_axes(std::span<const std::pair<u64, i64>> axes, u8* array, u8*& packed, bool unpacks) {
  const auto [length, stride] = axes.front();
  if (axes.size() == 1) return std::memcpy(unpacks ? array : packed, unpacks ? packed : array, length), void(packed += length);
  for (u64 index = 0; index < length; ++index) copy_axes(axes.subspan(1), array + i64(index) * stride, packed, unpacks);
}

}  // namespace

Norm::Norm(const Array& x, const Array& target, const Arguments& given) : dtype_(x.dtype), itemsize_(x.itemsize) {
  if (x.dtype != DType::FLOAT32 && x.dtype != DType::FLOAT16 && x.dtype != DType::BFLOAT16)
    refuse(PyExc_TypeError, "all_reduce_norm takes float32, float16 or bfloat16, and x has {}", x.view().attr("dtype"));
  if (x.shape().empty() || !x.shape().back())
    refuse(PyExc_ValueError, "x must be [..., hidden] with hidden at least 1, but has shape {}", to_tuple(x.shape()));
  rows.hidden = x.shape().back(), rows.rows = x.count / rows.hidden;
  rows.eps = read_float("eps", given[kEps]) + 0.0f, rows.weight_offset = read_float("weight_offset", given[kWeightOffset]) + 0.0f;
  if (rows.eps < 0) refuse(PyExc_ValueError, "eps must not be negative, got {}", given[kEps]);
  const int fp8 = PyObject_IsTrue(given[kFp8].ptr());
  if (fp8 < 0) throw nb::python_error();

  Array residual, weight, values, scales;
  residual.read(given[clique::kResidual]), weight.read(given[clique::kWeight]);
  require_like("residual", residual, x, x.shape()), require_like("weight", weight, x, x.shape().last(1));
  residual.require_writable("residual");
  if (fp8) {
    pair = glue("fp8_result")(x.view(), given[kOut]);
    values.read(pair[0]), scales.read(pair[1]);
    if (x.on_gpu() && !PyTuple_Check(given[kOut].ptr())) producers.push_back(values.current_stream());
  } else if (PyTuple_Check(given[kOut].ptr())) {
    refuse(PyExc_TypeError, "out is a pair only with fp8=True");
  }
  const Array* const arrays[] = {&target, &residual, &weight, &values, &scales};
  const char* const names[] = {&target == &x ? "x" : "out", "residual", "weight", "out[0]", "out[1]"};
  for (u32 role = 0; role < (fp8 ? kOperands : kValues); ++role) {
    const Array& array = *arrays[role];
    if (array.device != x.device) refuse(PyExc_ValueError, "{} and x are on different devices", names[role]);
    for (u32 earlier = 0; earlier < role; ++earlier)
      if (array.overlaps(*arrays[earlier])) refuse(PyExc_ValueError, "{} overlaps {}", names[role], names[earlier]);
    if (role != kTarget && role != kWeight && array.overlaps(x)) refuse(PyExc_ValueError, "{} overlaps x", names[role]);
    take(role, array);
  }
  const auto place = [&](u32 role) { return reinterpret_cast<u8*>(operands[role].packed); };
  rows.source = rows.target = place(kTarget), rows.residual = place(kResidual), rows.weight = place(kWeight);
  rows.values = place(kValues), rows.scales = place(kScales);
}

void Norm::take(u32 role, const Array& array) {
  Operand& operand = operands[role];
  operand.array = array.object, operand.keeper = nb::borrow(array.keeper());
  operand.packed = operand.address = array.address, operand.bytes = array.bytes();
  if (array.producer) producers.push_back(*array.producer);
  if (array.packed) return;
  operand.axes = nb::cast<Axes>(array.on_gpu() ? glue("axes")(array.view()) : array.view().attr("axes")());
  Array copy;
  copy.read(array.allocate(array.shape()));
  operand.packed = copy.address, operand.copy_keeper = nb::borrow(copy.keeper());
  if (copy.on_gpu()) producers.push_back(copy.current_stream());  // the allocator vouches for that one only
}

void Norm::sign(Signature& signature) const {
  signature.row = rows.hidden, signature.root = pair.is_valid();
  signature.digest = std::bit_cast<u32>(rows.eps) | u64(std::bit_cast<u32>(rows.weight_offset)) << 32;
}

void Norm::queue(const DeviceApi& api, u64 kernel, u64 strided, u64 stream, bool early) const {
  NormRows argument = rows;
  if (rows.rows)
    around_kernel(api, strided, stream, true, [&] {
      api.launch(kernel, std::min<u64>(rows.rows, INT_MAX), std::min<u32>(row_threads(divide_up(row_bytes(), NORM_PACKS)), MOST_THREADS / NORM_PACKS), &argument, stream, early);
    });
}

void Norm::run_on_host() const {
  static const auto normalize = instruction_sets().front().normalize;
  const auto copy = [](const Operand& each, bool unpacks) {
    u8* packed = reinterpret_cast<u8*>(each.packed);
    copy_axes(each.axes, reinterpret_cast<u8*>(each.address), packed, unpacks);
  };
  with_copies(true, copy, [&] { normalize(dtype_, rows); });
}

}  // namespace clique
