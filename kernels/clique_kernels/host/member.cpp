#include "member.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include <cstring>

namespace clique {
namespace {

// Work on more than this takes several microseconds, which other Python threads may have.
constexpr size_t kLongWorkBytes = 32 << 10;

struct Name {
  PyObject* object;
  u8 code;
  u8 item_bytes;
};

PyObject* numpy_array;
std::vector<Name> dtype_names, op_names;

const Name* find_name(const std::vector<Name>& names, const void* object) {
  for (const Name& name : names)
    if (name.object == object) return &name;
  return nullptr;
}

const PyArrayObject_fields* plain_array(nb::handle object, int flags) {
  if (object.type().ptr() != numpy_array) return nullptr;
  const auto* array = reinterpret_cast<const PyArrayObject_fields*>(object.ptr());
  return (array->flags & flags) == flags ? array : nullptr;
}

Loop find_loop(u8 dtype, u8 op) {
  static const auto find = instruction_sets().front().find;
  return find(dtype, op);
}

}  // namespace

void register_names(nb::handle array_type, nb::dict dtypes, nb::dict ops) {
  numpy_array = array_type.inc_ref().ptr();
  for (auto [dtype, code] : dtypes)
    dtype_names.push_back(
        {dtype.inc_ref().ptr(), nb::cast<u8>(code), nb::cast<u8>(dtype.attr("itemsize"))});
  for (auto [op, code] : ops) op_names.push_back({op.inc_ref().ptr(), nb::cast<u8>(code), 0});
}

Borrowed::Borrowed(nb::handle owner, size_t bytes) {
  if (PyObject_GetBuffer(owner.ptr(), &view_, PyBUF_WRITABLE)) throw nb::python_error();
  if (static_cast<size_t>(view_.len) >= bytes) return;
  PyBuffer_Release(&view_);
  throw nb::value_error("the shared memory is shorter than its layout");
}

Member::Member(nb::handle control, u32 rank, u32 size, u64 first_count)
    : control_(control, sizeof(Header) + size * sizeof(RankBlock)),
      block(control_.data(), rank, size),
      turns(block, first_count),
      steps_(block, first_count) {}

void Member::configure(nb::handle arena, size_t one_shot_bytes, size_t slice_bytes, u32 spins) {
  const size_t box_bytes = slice_bytes * block.size;
  arena_ = std::make_unique<Borrowed>(arena, 2 * block.size * box_bytes);
  steps_.use_arena(arena_->data(), box_bytes);
  steps_.spins = spins;
  tuning_ = {one_shot_bytes, slice_bytes};
}

void Member::begin(u64 call, u8 collective, u8 device, u8 dtype, u8 op, u8 root, bool captured,
                   u64 count, u64 digest) {
  turns.await(call);
  call_ = {call, count, digest, collective, device, dtype, op, root, captured, {}};
}

nb::bytes Member::exchange(nb::bytes message) {
  const size_t bytes = message.size();
  if (bytes > kInlineBytes) throw nb::value_error("the message does not fit a slot");
  std::memcpy(steps_.outbox(bytes), message.c_str(), bytes);
  {
    LazyGilRelease gil;
    steps_.step(call_, gil);
  }
  std::string all;
  for (u32 rank = 0; rank < block.size; ++rank)
    all.append(reinterpret_cast<const char*>(steps_.inbox(rank, bytes)), bytes);
  return nb::bytes(all.data(), all.size());
}

void Member::reduce(Loop loop, const u8* source, u8* target, size_t bytes) {
  host_bytes += bytes;
  LazyGilRelease gil;
  if (bytes > kLongWorkBytes) gil.before_blocking();
  clique::all_reduce(steps_, call_, gil, tuning_, loop, source, target, bytes);
}

void Member::all_reduce(uintptr_t source, uintptr_t target, size_t bytes) {
  const Loop loop = find_loop(call_.dtype, call_.op);
  if (!loop) throw nb::value_error("the type does not take this op");
  reduce(loop, reinterpret_cast<const u8*>(source), reinterpret_cast<u8*>(target), bytes);
}

bool Member::quick_all_reduce(nb::handle x, nb::handle op, nb::handle out) {
  const auto* source = plain_array(x, NPY_ARRAY_C_CONTIGUOUS);
  const auto* target =
      plain_array(out.is_none() ? x : out, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_WRITEABLE);
  if (!source || !target || !turns.idle() || disowned) return false;
  const Name* dtype = find_name(dtype_names, source->descr);
  const Name* operation = find_name(op_names, op.ptr());
  if (!dtype || !operation || source->descr != target->descr || source->nd != target->nd)
    return false;
  u64 count = 1;
  for (int axis = 0; axis < source->nd; ++axis) {
    if (source->dimensions[axis] != target->dimensions[axis]) return false;
    count *= source->dimensions[axis];
  }
  const size_t bytes = count * dtype->item_bytes;
  const size_t apart = std::abs(source->data - target->data);
  const Loop loop = find_loop(dtype->code, operation->code);
  if (!loop || (apart && apart < bytes)) return false;

  const u64 call = turns.take();
  struct Finish {
    Turns& turns;
    u64 call;
    ~Finish() { turns.finish(call); }
  } finish{turns, call};
  begin(call, Collective::ALL_REDUCE, Device::CPU, dtype->code, operation->code, 0, false, count, 0);
  try {
    reduce(loop, reinterpret_cast<u8*>(source->data), reinterpret_cast<u8*>(target->data), bytes);
  } catch (const nb::python_error&) {
    abort("interrupted in the middle of a call");
    throw;
  }
  return true;
}

void Member::abort(const std::string& reason) {
  Report report = blame(Failure::ABORTED, bit(block.rank));
  reason.copy(report.text, sizeof report.text - 1);
  block.fail(report);
}

void Member::disown() {
  disowned = true;
  static_cast<void>(watchdog.release());  // its thread does not exist in this process
}

}  // namespace clique
