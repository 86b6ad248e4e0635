// A call whose arguments have been checked, in the terms that every engine understands.
#pragma once

#include <array>
#include <memory>

#include "calls/arrays.h"
#include "shm/collectives.h"

namespace clique {

// The parts that a method's parameters can play, by their names.
enum Role {
  kX, kOut, kOp, kRoot, kPeer, kTag, kCounts, kSendCounts, kRecvCounts, kCodec, kDevice, kStream, kAsyncOp,
  kResidual, kWeight, kEps, kWeightOffset, kFp8, kRoles
};
constexpr const char* kRoleNames[kRoles] = {
    "x", "out", "op", "root", "peer", "tag", "counts", "send_counts", "recv_counts", "codec", "device", "stream", "async_op",
    "residual", "weight", "eps", "weight_offset", "fp8"};
using Arguments = std::array<nb::handle, kRoles>;  // None for a part that the method lacks

enum class Ranks { kNone, kAll, kRoot, kOthers };  // of which the last are all but the root

// What becomes of axis 0 between a rank's x and its result.
enum class Rows { kKept, kJoined, kSplit, kExchanged };

struct Traits {
  u8 collective;
  Ranks gives, takes;
  Rows rows;
  bool reduces;
};

const Traits& traits_of(u8 collective);

class Norm;

class CallDesc {
 public:
  // Raises if the call must be refused. The arguments must outlast it.
  CallDesc(const Traits& traits, u32 rank, u32 size, const Arguments& given);

  bool is_message() const { return traits.collective == Collective::SEND || traits.collective == Collective::RECV; }
  bool on_gpu() const { return device >= 0; }
  bool in_place() const { return source && target && same_; }
  bool all_packed() const { return (!source || source->packed) && (!target || target->packed); }
  const Array* any_array() const { return source ? source : target; }

  // The input, if the call writes over any of it that it would need again.
  const Array* overwritten() const;

  // The `Call` of `_calls/call.py`.
  nb::object to_python() const;

  const Traits& traits;
  Signature signature{};  // without its number
  u32 root = 0;           // or the peer. Across nodes it may not fit a signature
  int device = -1;
  const Array *source = nullptr, *target = nullptr;
  // In bytes, for each rank: how the source is cut, and how the target is joined. A call that does
  // neither has its one length in `sends`.
  Partition sends, receives;
  nb::handle result = nb::none();
  std::shared_ptr<Norm> norm;  // what follows the all-reduce of an all_reduce_norm

 private:
  void read_x(nb::handle array, nb::handle op);
  void read_norm(const Arguments& given);
  void keep_rows(const Arguments& given, bool takes);
  void join_rows(const Arguments& given, bool takes);
  void split_rows(const Arguments& given, bool gives);
  void exchange_rows(const Arguments& given);

  void read_counts(Partition& rows, const char* name, nb::handle counts) const;
  void cut(Partition& rows, const char* name, nb::handle counts, const Array& array) const;
  void sign_pieces(const Partition& rows);
  void scale(Partition& rows) const;
  void take_output(nb::handle out, std::optional<u64> rows, std::optional<i64> own_offset);

  const u32 rank_, size_;
  Array x_, out_;
  bool same_ = false;
};

}  // namespace clique
