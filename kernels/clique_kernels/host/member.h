// A rank's place in a clique, as Python sees it. `_host.pyi` describes each method.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "all_reduce.h"
#include "turns.h"
#include "watchdog.h"

namespace clique {

namespace nb = nanobind;

// Keeps a Python object's memory, a mapping for instance, in place.
class Borrowed {
 public:
  Borrowed(nb::handle owner, size_t bytes);
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&view_); }
  u8* data() const { return static_cast<u8*>(view_.buf); }

 private:
  Py_buffer view_;
};

class Member {
  Borrowed control_;
  std::unique_ptr<Borrowed> arena_;

 public:
  Member(nb::handle control, u32 rank, u32 size, u64 first_count);

  void configure(nb::handle arena, size_t one_shot_bytes, size_t slice_bytes, u32 spins);
  void begin(u64 call, u8 collective, u8 device, u8 dtype, u8 op, u8 root, bool captured,
             u64 count, u64 digest);
  nb::bytes exchange(nb::bytes message);
  void all_reduce(uintptr_t source, uintptr_t target, size_t bytes);
  bool quick_all_reduce(nb::handle x, nb::handle op, nb::handle out);
  void abort(const std::string& reason);
  void disown();

  Block block;
  Turns turns;
  std::unique_ptr<Watchdog> watchdog;
  u64 host_bytes = 0;
  bool disowned = false;

 private:
  void reduce(Loop loop, const u8* source, u8* target, size_t bytes);

  Steps steps_;
  Tuning tuning_;
  Signature call_{};
};

// Tells quick calls which objects stand for which codes. Keeps them for good.
void register_names(nb::handle array_type, nb::dict dtypes, nb::dict ops);

}  // namespace clique
