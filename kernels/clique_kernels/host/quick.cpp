// The entry of a small call. Checking arguments in Python would take ten times as long as the call.
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include "in_turn.h"
#include "rows.h"
#include "torn.h"

#include <numpy/arrayobject.h>

namespace clique {
namespace {

struct Name {
  PyObject* object;
  u8 code;
};

std::vector<Name> dtype_names, op_names;

u8 dtype_code(const PyArray_Descr* dtype) {
  for (const Name& name : dtype_names)
    if (name.object == reinterpret_cast<const PyObject*>(dtype)) return name.code;
  return DType::NONE;
}

u8 op_code(nb::handle op) {
  for (const Name& name : op_names)
    if (name.object == op.ptr()) return name.code;
  for (const Name& name : op_names)
    if (PyUnicode_CheckExact(op.ptr()) && !PyUnicode_Compare(name.object, op.ptr()))
      return name.code;
  return Op::NONE;
}

// The value of a plain int below `limit`, or else `limit`.
u64 index_below(nb::handle number, u64 limit) {
  int overflow = 0;
  if (!PyLong_CheckExact(number.ptr())) return limit;
  return std::min<u64>(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow), limit);
}

// A contiguous array of a known type, which no failed call has torn.
struct Plain {
  Plain(nb::handle object, bool written) {
    const int flags = NPY_ARRAY_C_CONTIGUOUS | (written ? NPY_ARRAY_WRITEABLE : 0);
    if (!PyArray_CheckExact(object.ptr())) return;
    array = reinterpret_cast<PyArrayObject*>(object.ptr());
    if (!PyArray_CHKFLAGS(array, flags)) return;
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis) count *= PyArray_DIM(array, axis);
    bytes = count * PyArray_ITEMSIZE(array);
    data = static_cast<u8*>(PyArray_DATA(array));
    const u64 start = reinterpret_cast<u64>(data);
    if (TornArrays::find(start, start + bytes).empty()) dtype = dtype_code(PyArray_DESCR(array));
  }
  explicit operator bool() const { return dtype != DType::NONE; }

  PyArrayObject* array = nullptr;
  u8 dtype = DType::NONE;
  u8* data = nullptr;
  size_t count = 1, bytes = 0;
};

// The array that takes the result: `out` if it has x's shape with rows * times / parts rows, or
// a new one.
nb::object output(const Plain& x, nb::handle out, u32 times, u32 parts) {
  const int axes = PyArray_NDIM(x.array);
  npy_intp shape[NPY_MAXDIMS];
  std::copy_n(PyArray_DIMS(x.array), axes, shape);
  if (times != 1 || parts != 1) {
    if (!axes || shape[0] % parts) return {};
    shape[0] = shape[0] / parts * times;
  }
  if (out.is_none()) {
    PyArray_Descr* const dtype = PyArray_DESCR(x.array);
    Py_INCREF(dtype);
    PyObject* const made = PyArray_Empty(axes, shape, dtype, 0);
    if (!made) PyErr_Clear();
    return nb::steal(made);
  }
  const Plain given(out, true);
  const bool fits = given.dtype == x.dtype && PyArray_NDIM(given.array) == axes &&
                    std::equal(shape, shape + axes, PyArray_DIMS(given.array));
  const bool apart = given.data + given.bytes <= x.data || x.data + x.bytes <= given.data;
  const bool same = given.data == x.data && given.bytes == x.bytes;
  return fits && (apart || same) ? nb::borrow(out) : nb::object();
}

void run_turn(Member& member, const Signature& call, const Arrays& arrays) {
  in_turn(member, call, [&](const Signature&) { member.run(arrays); });
}

}  // namespace

void register_name(nb::handle dtype_or_op, u8 code) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  auto& names = PyUnicode_Check(dtype_or_op.ptr()) ? op_names : dtype_names;
  names.push_back({dtype_or_op.inc_ref().ptr(), code});
}

// This must give the signatures and pieces that `_calls.py` gives: a peer may come from there.
nb::object quick_call(Member& member, u8 collective, nb::handle x, nb::handle out, nb::handle op,
                      nb::handle root) {
  using namespace Collective;
  const u32 size = member.block.size;
  const u64 root_rank = index_below(root, size);
  if (!member.turns.idle() || member.disowned || root_rank == size) return not_made();
  const bool is_root = root_rank == member.block.rank;
  Signature call{};
  call.collective = collective;
  call.root = root_rank;
  const auto whole = [&](size_t bytes) { return Pieces(size, [=](u32 r) { return r ? 0 : bytes; }); };
  const auto even = [&](size_t bytes) { return Pieces(size, [=](u32) { return bytes; }); };
  if (collective == BARRIER) {
    run_turn(member, call, {nullptr, nullptr, whole(0), whole(0)});
    return nb::none();
  }

  // Off the root, scatter knows the size of a piece from `out`.
  const bool only_takes = (collective == SCATTER || collective == BROADCAST) && !is_root;
  const bool only_gives = (collective == REDUCE || collective == GATHER) && !is_root;
  const bool in_place = out.is_none() && (collective == ALL_REDUCE || collective == REDUCE);
  const nb::handle first = collective == SCATTER && !is_root ? out : x;
  const Plain given(first, only_takes || (in_place && !only_gives));
  if (!given) return not_made();
  call.dtype = given.dtype;
  if (collective == ALL_REDUCE || collective == REDUCE || collective == REDUCE_SCATTER)
    if (!find_loop(call.dtype, call.op = op_code(op))) return not_made();

  const bool joins = collective == ALL_GATHER || collective == GATHER;
  const bool cuts = collective == REDUCE_SCATTER || collective == ALL_TO_ALL ||
                    (collective == SCATTER && is_root);
  if (cuts && !PyArray_NDIM(given.array)) return not_made();
  nb::object result;
  if (only_gives) result = nb::none();
  else if (only_takes || in_place || collective == BROADCAST) result = nb::borrow(first);
  else if (joins && !PyArray_NDIM(given.array)) return not_made();
  else result = output(given, out, joins || collective == ALL_TO_ALL ? size : 1, cuts ? size : 1);
  if (!result.is_valid()) return not_made();

  const u8* const source = only_takes ? nullptr : given.data;
  u8* const target =
      only_gives || (collective == BROADCAST && is_root) ? nullptr : static_cast<u8*>(PyArray_DATA((PyArrayObject*)result.ptr()));
  const size_t piece = cuts ? given.bytes / size : given.bytes;
  call.count = collective == ALL_TO_ALL ? 0 : cuts ? given.count / size : given.count;
  const bool deals = cuts || collective == SCATTER;
  if (const size_t axes = PyArray_NDIM(given.array); (deals || joins) && axes > 1)
    call.row = row_code(std::span<const npy_intp>(PyArray_DIMS(given.array) + 1, axes - 1));
  run_turn(member, call,
           {source, target, deals ? even(piece) : whole(joins ? 0 : piece),
            joins || collective == ALL_TO_ALL ? even(piece) : whole(0)});
  return result;
}

nb::object quick_message(Member& member, u8 collective, nb::handle x, nb::handle peer,
                         nb::handle tag) {
  const Plain given(x, collective == Collective::RECV);
  const u64 rank = index_below(peer, member.block.size), number = index_below(tag, 1ull << 63);
  if (!given || member.disowned || rank == member.block.size || number >> 63) return not_made();
  Signature call{};
  call.call = number;
  call.count = given.count;
  call.collective = collective;
  call.dtype = given.dtype;
  call.root = rank;
  member.transfer({call, given.data, given.bytes});
  return nb::borrow(x);
}

}  // namespace clique
