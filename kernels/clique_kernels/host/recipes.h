// A recipe is a call that Python has checked and planned, ready to be made again on other arrays
// of the same form. It takes the same steps as Python, so each rank chooses for itself.
// `run` returns false, having done nothing, if the call is one for Python after all.
#pragma once

#include <optional>

#include "directory.h"
#include "flights.h"
#include "in_turn.h"
#include "torn.h"

namespace clique {

// The lengths of a call's source and target, and the one way in which they may overlap.
struct Extents {
  bool allow(u64 source, u64 target) const {
    if (!TornArrays::find(source, source + bytes[0]).empty()) return false;
    if (source + bytes[0] <= target || target + bytes[1] <= source) return true;
    return overlap == static_cast<i64>(target - source);
  }
  u64 bytes[2];
  std::optional<i64> overlap;
};

struct Form {
  Signature signature;
  Arrays arrays;
  Extents extents;
};

struct HostRecipe {
  bool run(u64 source, u64 target);

  nb::object owner;  // of the member
  Member& member;
  Form form;
};

// One thing to queue on a stream. `_gpu/recipes.py` writes these down, and describes the stand-ins.
struct Action {
  enum Kind : u32 { kLaunch, kWriteWord, kWaitForAnyBit };
  static constexpr u32 kTicket = ~0u;
  static constexpr int kArrayShift = 56;
  static constexpr size_t kTicketWord = 4, kMostWords = 512;

  u32 kind;
  u64 address;  // of the kernel, or of the gate
  u32 value;    // the blocks, or what is written
  u32 threads;
  std::vector<u64> argument;
  std::vector<u32> stand_ins;  // which of its words are places in the ranks' arrays
};

// What all of a rank's GPU recipes share.
struct RecipeBook {
  nb::object owners;  // of the next three
  Member& member;
  Flights& flights;
  Directory& directory;
  u64 calls = 0, bytes = 0, symmetric_calls = 0, export_hits = 0;
  u64 unswept_calls = 0, unswept_bytes = 0;
};

class GpuRecipe {
 public:
  // `arrays` are those that the call uses on any rank, each 2 * rank + side, and none if no rank
  // reaches another's. `lengths` is what `agree` must give, if the call takes that step.
  // With `signals`, the last action is a kernel whose argument ends with a serial number.
  GpuRecipe(nb::handle book, Form form, std::vector<Action> actions, std::vector<u32> arrays,
            std::vector<size_t> lengths, bool signals);

  // If the peers' part turns out not to fit, `resume(request, number, lengths, declarations)`
  // finishes the call, given what the steps taken so far have brought.
  bool run(u64 source, u64 target, u64 stream, nb::handle request, nb::handle resume);

 private:
  bool locate(const Declaration* declared, u64* bases, Flight& flight) const;
  void queue(const u64* bases, u32 ticket, u64 serial, u64 stream) const;
  void count(const Declaration* own) const;
  void sweep() const;

  nb::object owner_;
  RecipeBook& book_;
  Form form_;
  std::vector<Action> actions_;
  std::vector<u32> arrays_, reached_;
  std::vector<size_t> lengths_;
  bool signals_;
};

}  // namespace clique
