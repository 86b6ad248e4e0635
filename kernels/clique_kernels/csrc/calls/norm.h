// The part of all_reduce_norm that follows the all-reduce, and involves no other rank.
#pragma once

#include "calls/call_desc.h"
#include "gpu/device_api.h"
#include "gpu/kernel_arguments.h"

namespace clique {

// An array, for as long as a call needs it.
struct Operand {
  nb::object array, keeper;
  u64 address = 0, bytes = 0;
  Axes axes;               // if it has strides
  u64 packed = 0;          // its address, or then that of a contiguous copy,
  nb::object copy_keeper;  // which this keeps
};

class Norm {
 public:
  // Raises if the call must be refused. The all-reduce goes from `x` to `target`.
  Norm(const Array& x, const Array& target, const Arguments& given);

  void sign(Signature& signature) const;

  // These need no GIL. In the last two, the target has the ranks' sum.
  template <class Launch>
  void around_kernel(const DeviceApi& api, u64 strided, u64 stream, bool with_target, Launch launch) const {
    with_copies(with_target, [&](const Operand& each, bool unpacks) {
      StridedCopy copy(each.address, each.axes, 0, each.bytes, each.packed, unpacks);
      api.launch(strided, copy.blocks(), THREADS, &copy, stream);
    }, launch);
  }
  void queue(const DeviceApi& api, u64 kernel, u64 strided, u64 stream, bool early) const;
  void run_on_host() const;

  u64 row_bytes() const { return rows.hidden * itemsize_; }

  enum { kTarget, kResidual, kWeight, kValues, kScales, kOperands };
  Operand operands[kOperands];
  NormRows rows{};
  nb::object pair;             // the FP8 result
  std::vector<u64> producers;  // streams that may still be using an operand

 private:
  void take(u32 role, const Array& array);

  template <class Copy, class Run>
  void with_copies(bool with_target, Copy copy, Run run) const {
    const auto is_copied = [&](u32 role) { return !operands[role].axes.empty() && (role != kTarget || with_target); };
    for (u32 role : {kTarget, kResidual, kWeight})
      if (is_copied(role)) copy(operands[role], false);
    run();
    for (u32 role : {kTarget, kResidual, kValues, kScales})
      if (is_copied(role)) copy(operands[role], true);
  }

  const u8 dtype_;
  const u64 itemsize_;
};

}  // namespace clique
