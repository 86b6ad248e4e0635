// Finds the recipe for a call's form, and runs it. `_repeats.py` says what goes in the table.
#pragma once

#include "recipes.h"

namespace clique {

// A recipe, and which of a call's arguments play which part in it. -1 is for none.
struct Repeat {
  nb::object recipe;
  int source, target, result;
  nb::object current_stream;  // None on the host
  nb::object allocate;        // makes `out` from x, where the caller gives none; or None
};

class Repeats {
 public:
  Repeats(nb::dict table, nb::dict glances, nb::object stream_handle)
      : table_(table), glances_(glances), stream_handle_(stream_handle) {}

  // None if the call is not a simple one.
  nb::object form(nb::handle describe, nb::tuple arguments) const {
    Addresses unused;
    return glance(describe, arguments, unused);
  }

  // The call's result, or NotImplemented if it has not been made.
  nb::object run(nb::handle describe, nb::tuple arguments, nb::handle stream, nb::handle resume) const;

 private:
  static constexpr size_t kMostArguments = 8;
  using Addresses = u64[kMostArguments];

  nb::object glance(nb::handle describe, const nb::tuple& arguments, Addresses addresses) const;
  nb::object look(nb::handle array, u64& address) const;

  nb::dict table_, glances_;
  nb::object stream_handle_;
};

}  // namespace clique
