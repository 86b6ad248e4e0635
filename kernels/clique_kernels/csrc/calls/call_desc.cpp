#include "calls/call_desc.h"

#include <nanobind/stl/shared_ptr.h>

#include "calls/arguments.h"
#include "calls/norm.h"
#include "calls/rows.h"
#include "shm/member.h"

namespace clique {
namespace {

using enum Ranks;
using enum Rows;

constexpr Traits kCollectives[] = {
    {Collective::BARRIER, kNone, kNone, kKept, false},
    {Collective::GROW, kNone, kNone, kKept, false},
    {Collective::ALL_REDUCE, kAll, kAll, kKept, true},
    {Collective::ALL_REDUCE_NORM, kAll, kAll, kKept, true},
    {Collective::REDUCE, kAll, Ranks::kRoot, kKept, true},
    {Collective::BROADCAST, Ranks::kRoot, kOthers, kKept, false},
    {Collective::ALL_GATHER, kAll, kAll, kJoined, false},
    {Collective::GATHER, kAll, Ranks::kRoot, kJoined, false},
    {Collective::REDUCE_SCATTER, kAll, kAll, kSplit, true},
    {Collective::SCATTER, Ranks::kRoot, kAll, kSplit, false},
    {Collective::ALL_TO_ALL, kAll, kAll, kExchanged, false},
    {Collective::SEND, kAll, kNone, kKept, false},
    {Collective::RECV, kNone, kAll, kKept, false},
};

nb::tuple lengths_of(const Partition& pieces, u32 count) {
  const nb::tuple made = new_tuple(count);
  for (u32 rank = 0; rank < count; ++rank)
    PyTuple_SET_ITEM(made.ptr(), rank, nb::int_(pieces.bytes(rank)).release().ptr());
  return made;
}

}  // namespace

const Traits& traits_of(u8 collective) {
  for (const Traits& traits : kCollectives)
    if (traits.collective == collective) return traits;
  throw nb::value_error("that is no data call");
}

CallDesc::CallDesc(const Traits& traits, u32 rank, u32 size, const Arguments& given)
    : traits(traits), rank_(rank), size_(size) {
  signature.collective = traits.collective;
  if (is_message()) {
    root = read_rank("peer", given[kPeer], size);
    signature.call = read_tag(given[kTag]);
  } else if (traits.gives == Ranks::kRoot || traits.takes == Ranks::kRoot) {
    root = read_rank("root", given[Role::kRoot], size);
  }
  signature.root = root;
  const auto includes = [&](Ranks ranks) { return ranks == kAll || ranks == (rank == root ? Ranks::kRoot : kOthers); };
  const bool gives = includes(traits.gives), takes = includes(traits.takes);
  sends.fill(size, 0), receives.fill(size, 0);

  if (traits.collective == Collective::BARRIER) {
    if (!given[kDevice].is_none()) device = nb::cast<int>(glue("device")(given[kDevice]));
  } else if (traits.collective == Collective::ALL_REDUCE_NORM) {
    read_norm(given);
  } else if (traits.rows == kSplit) {
    split_rows(given, gives);
  } else {
    read_x(given[kX], given[kOp]);
    source = gives ? &x_ : nullptr;
    if (traits.rows == kKept) keep_rows(given, takes);
    else if (traits.rows == kJoined) join_rows(given, takes);
    else exchange_rows(given);
  }
  if (traits.rows != kKept) signature.row = row_code(x_.row_shape());
  signature.device = on_gpu() ? Device::CUDA : Device::CPU;
  if (!given[kCodec].is_none()) {
    const u16 codec = nb::cast<u16>(glue("codec")(given[kCodec], x_.view(), given[kOp]));
    signature.codec = size > 1 ? codec : 0;  // or else nothing travels
  }
}

// The array that gives the call its type and its device.
void CallDesc::read_x(nb::handle array, nb::handle op) {
  x_.read(array);
  device = x_.device, signature.dtype = x_.dtype, signature.digest = x_.digest;
  if (traits.reduces && !find_loop(x_.dtype, signature.op = find_op(op))) glue("refuse_reduction")(x_.view(), op);
}

void CallDesc::read_norm(const Arguments& given) {
  x_.read(given[kX]);
  device = x_.device, signature.dtype = x_.dtype, signature.op = Op::SUM, source = &x_;
  Arguments plain = given;
  if (PyTuple_Check(given[kOut].ptr())) plain[kOut] = Py_None;  // it is for the FP8 result
  keep_rows(plain, true);
  norm = std::make_shared<Norm>(x_, *target, given);
  norm->sign(signature);
  if (norm->pair.is_valid()) result = norm->pair;
}

void CallDesc::keep_rows(const Arguments& given, bool takes) {
  signature.count = x_.count;
  sends.assign(size_, [&](u32 rank) { return rank ? 0 : x_.bytes(); });
  if (!traits.reduces) result = x_.object;
  if (!takes) return;
  if (!given[kOut].is_none()) return take_output(given[kOut], std::nullopt, 0);
  x_.require_writable("x");
  target = &x_, result = x_.object, same_ = true;
}

void CallDesc::join_rows(const Arguments& given, bool takes) {
  const u64 own = x_.shape().empty() ? 1 : x_.shape()[0];
  if (given[kCounts].is_none()) receives.fill(size_, own);
  else read_counts(receives, "counts", given[kCounts]);
  if (receives.bytes(rank_) != own)
    refuse(PyExc_ValueError, "counts gives this rank {} rows, but x has {}", receives.bytes(rank_), own);
  const u64 rows = receives.start(size_);
  sign_pieces(receives), scale(receives);
  if (takes) take_output(given[kOut], rows, -i64(receives.start(rank_)));
}

void CallDesc::split_rows(const Arguments& given, bool gives) {
  if (!gives && !given[kOut].is_none()) {  // it gives the shape and the type
    read_x(given[kOut], given[kOp]);
    x_.require_writable("out");
    signature.count = x_.count, sends.fill(size_, x_.bytes());
    target = &x_, result = x_.object;
    return;
  }
  if (!gives && given[kX].is_none())
    refuse(PyExc_ValueError, "off the root, scatter needs out: it gives the shape and the type");
  read_x(given[kX], given[kOp]);
  source = gives ? &x_ : nullptr;
  cut(sends, traits.reduces ? "counts" : "", given[kCounts], x_);
  const u64 rows = sends.bytes(rank_);
  sign_pieces(sends), scale(sends);
  take_output(given[kOut], rows, sends.start(rank_));
}

void CallDesc::exchange_rows(const Arguments& given) {
  cut(sends, "send_counts", given[kSendCounts], x_);
  if (!given[kRecvCounts].is_none()) {
    read_counts(receives, "recv_counts", given[kRecvCounts]);
  } else if (sends.is_even()) {
    receives.fill(size_, sends.longest);
  } else if (!given[kOut].is_none()) {
    out_.read(given[kOut]);
    cut(receives, "recv_counts", nb::none(), out_);
  } else {
    refuse(PyExc_ValueError, "uneven send_counts need recv_counts");
  }
  const u64 rows = receives.start(size_);
  const bool alike = sends == receives;
  scale(sends), scale(receives);
  take_output(given[kOut], rows, alike ? std::optional<i64>(0) : std::nullopt);
}

// Pieces count rows until they are scaled.
void CallDesc::read_counts(Partition& rows, const char* name, nb::handle counts) const {
  const std::vector<u64> lengths = read_lengths(name, counts);
  if (lengths.size() != size_)
    refuse(PyExc_ValueError, "{} must have one entry for each of {} ranks, got {}", name, size_, lengths.size());
  rows.assign(size_, [&](u32 rank) { return lengths[rank]; });
  if (u64 bytes; __builtin_mul_overflow(rows.longest, std::max<u64>(x_.row_count() * x_.itemsize, 1), &bytes) ||
                 bytes > (1ull << 62) / size_)
    refuse(PyExc_ValueError, "{} are too large for any machine", name);
}

void CallDesc::cut(Partition& rows, const char* name, nb::handle counts, const Array& array) const {
  if (array.shape().empty()) refuse(PyExc_ValueError, "x has no axis 0 to split");
  const u64 all = array.shape()[0];
  if (counts.is_none()) {
    if (all % size_)
      refuse(PyExc_ValueError, "{} rows do not divide among {} ranks{}{}", all, size_, *name ? ": give " : "", name);
    return rows.fill(size_, all / size_);
  }
  read_counts(rows, name, counts);
  if (rows.start(size_) != all)
    refuse(PyExc_ValueError, "{} add up to {}, but x has {} rows", name, rows.start(size_), all);
}

// The count is that of one piece; if they are uneven, that of all, with a digest of each.
void CallDesc::sign_pieces(const Partition& rows) {
  const bool even = rows.is_even();
  signature.count = (even ? rows.longest : rows.start(size_)) * x_.row_count();
  for (u32 rank = 0; !even && rank < size_; ++rank) signature.digest = mix(signature.digest, rows.bytes(rank));
}

void CallDesc::scale(Partition& rows) const { rows.scale(x_.row_count() * x_.itemsize); }

// The result has x's shape, or else `rows` of x's. It may share memory with x only by starting
// `own_offset` bytes after it, which is where this rank's part of the data already is.
void CallDesc::take_output(nb::handle out, std::optional<u64> rows, std::optional<i64> own_offset) {
  i64 lengths[Array::kMostAxes];
  std::ranges::copy(x_.shape(), lengths);
  if (rows) lengths[0] = *rows;
  const Array::Shape shape(lengths, std::max<size_t>(x_.shape().size(), rows.has_value()));
  if (!out_) out_.read(out.is_none() ? x_.allocate(shape) : nb::borrow(out));
  target = &out_, result = out_.object;
  if (out.is_none()) {
    if (on_gpu()) out_.producer = out_.current_stream();  // the allocator vouches for that one only
    return;
  }
  out_.require_writable("out");
  if (out_.dtype != x_.dtype || (x_.dtype == DType::OTHER && out_.view().attr("dtype").not_equal(x_.view().attr("dtype"))))
    refuse(PyExc_TypeError, "out has type {}, but x has {}", out_.view().attr("dtype"), x_.view().attr("dtype"));
  if (!std::ranges::equal(out_.shape(), shape))
    refuse(PyExc_ValueError, "out has shape {}, but the result has {}", to_tuple(out_.shape()), to_tuple(shape));
  if (out_.device != device) refuse(PyExc_ValueError, "out and x are on different devices");
  if ((same_ = own_offset == 0 && out_.same_elements(x_))) return;
  const bool at_own_part = x_.contiguous && out_.contiguous && own_offset == i64(out_.address - x_.address);
  if (!at_own_part && out_.overlaps(x_))
    refuse(PyExc_ValueError, "out overlaps x without being the same elements, or this rank's part");
}

const Array* CallDesc::overwritten() const {
  if (!target || !x_.bytes() || traits.rows == kJoined || (traits.rows == kSplit && !traits.reduces)) return nullptr;
  const bool inside = x_.packed && target->packed && target->address - x_.address < x_.bytes();
  return same_ || inside ? &x_ : nullptr;
}

nb::object CallDesc::to_python() const {
  const auto view = [&](const Array* array) -> nb::handle {
    if (!array) return nb::none();
    if (array->producer) array->view().attr("producer") = *array->producer;
    return array->view();
  };
  const bool whole = traits.rows == kKept && any_array();
  const u32 cuts = traits.rows == kSplit || traits.rows == kExchanged ? size_ : whole;
  const u32 joins = traits.rows == kJoined || traits.rows == kExchanged ? size_ : 0;
  return glue("call")(nb::bytes(&signature, sizeof signature), root, device, view(in_place() ? target : source),
                      view(target), lengths_of(sends, cuts), lengths_of(receives, joins), result, norm);
}

}  // namespace clique
