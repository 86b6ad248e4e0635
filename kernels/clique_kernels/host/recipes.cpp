#include "recipes.h"

#include <nanobind/stl/vector.h>

namespace clique {
namespace {

// A look at the GPU's progress is not free, so the arrays of small calls are let go in batches.
constexpr u64 kSweepCalls = 16, kSweepBytes = 1 << 20;

// As `ticket` in `_verdict.py`.
u32 ticket_of(u64 call) { return static_cast<u32>(call) | 1u << 31; }

u32 array_of(u64 stand_in) { return (stand_in >> Action::kArrayShift) - 1; }

}  // namespace

bool HostRecipe::run(u64 source, u64 target) {
  if (!member.turns.idle() || !form.extents.allow(source, target)) return false;
  form.arrays.source = reinterpret_cast<const u8*>(source);
  form.arrays.target = reinterpret_cast<u8*>(target);
  in_turn(member, form.signature, [&](const Signature&) { member.run(form.arrays); });
  return true;
}

GpuRecipe::GpuRecipe(nb::handle book, Form form, std::vector<Action> actions,
                     std::vector<u32> arrays, std::vector<size_t> lengths, bool signals)
    : owner_(nb::borrow(book)),
      book_(nb::cast<RecipeBook&>(book)),
      form_(form),
      actions_(std::move(actions)),
      arrays_(std::move(arrays)),
      lengths_(std::move(lengths)),
      signals_(signals) {
  for (Action& action : actions_) {
    if (action.argument.size() > Action::kMostWords) throw nb::value_error("the argument is too long");
    for (const u32 word : action.stand_ins) {
      const u32 array = array_of(action.argument.at(word));
      if (array >= 2 * book_.member.block.size) throw nb::value_error("that is no stand-in");
      if (!std::ranges::count(reached_, array)) reached_.push_back(array);
    }
  }
}

bool GpuRecipe::run(u64 source, u64 target, u64 stream, nb::handle request, nb::handle resume) {
  Member& member = book_.member;
  Flights& flights = book_.flights;
  if (!member.turns.idle() || !form_.extents.allow(source, target) || !flights.api.is_eager(stream))
    return false;
  Flight flight;
  flight.held.reserve(3 + reached_.size());
  flight.held.push_back(nb::borrow(request));
  u64 bases[2 * kMaxRanks];
  u64* const mine = bases + 2 * member.block.rank;
  mine[0] = source, mine[1] = target;
  Declaration own[2];
  for (u32 side = 0; side < 2 && !arrays_.empty(); ++side) {
    if (!mine[side]) continue;
    const u64 bytes = form_.extents.bytes[side];
    const bool again = side && source == target && bytes == form_.extents.bytes[0];
    own[side] = again ? own[0] : book_.directory.declare(flights.api, mine[side], bytes, flight.held);
    if (!own[side].address) return false;
  }

  in_turn(member, form_.signature, [&](const Signature& call) {
    const u32 ticket = flight.ticket = ticket_of(call.call);
    flight.signature = call;
    try {
      std::vector<size_t> lengths;
      nb::object heard = nb::none();
      bool fits = false;
      flights.follow(stream);
      if (!lengths_.empty()) lengths = member.agree(form_.arrays);
      if (lengths == lengths_) {
        const nb::bytes joined = member.exchange(nb::bytes(own, arrays_.empty() ? 0 : sizeof own));
        fits = arrays_.empty() || locate(static_cast<const Declaration*>(joined.data()), bases, flight);
        heard = joined;
      }
      if (!fits) return void(resume(request, call.call, lengths, heard));
      const u64 serial = signals_ ? flights.added() + 1 : 0;
      without_gil([&] { queue(bases, ticket, serial, stream); });
    } catch (...) {
      // Peers may have the arrays by now. They are held until all acknowledge a failure.
      member.abort("interrupted or closed in the middle of a call");
      flights.add(std::move(flight), stream);
      throw;
    }
    if (signals_) flights.push(std::move(flight));
    else flights.add(std::move(flight), stream);
    count(own);
    sweep();
  });
  return true;
}

// False if any array is staged or has a new handle, or if one of this rank's work is not mapped
// yet or not aligned.
bool GpuRecipe::locate(const Declaration* declared, u64* bases, Flight& flight) const {
  const Block& block = book_.member.block;
  for (u32 array = 0; array < 2 * block.size; ++array)
    if (declared[array].is_new) return false;
  for (u32 array : arrays_)
    if (!declared[array].address) return false;
  for (u32 array : reached_) {
    if (array / 2 != block.rank)
      bases[array] = book_.directory.reach(array / 2, declared[array], flight.held);
    if (!bases[array] || bases[array] % 16) return false;
  }
  return true;
}

void GpuRecipe::queue(const u64* bases, u32 ticket, u64 serial, u64 stream) const {
  const DeviceApi& api = book_.flights.api;
  for (const Action& action : actions_) {
    if (action.kind == Action::kWaitForAnyBit) {
      api.wait_for_any_bit(stream, action.address);
    } else if (action.kind == Action::kWriteWord) {
      api.write_word(stream, action.address, action.value == Action::kTicket ? ticket : action.value);
    } else {
      u64 argument[Action::kMostWords];
      std::ranges::copy(action.argument, argument);
      std::memcpy(argument + Action::kTicketWord, &ticket, sizeof ticket);
      if (serial && &action == &actions_.back()) argument[action.argument.size() - 1] = serial;
      for (u32 word : action.stand_ins)
        argument[word] = bases[array_of(argument[word])] + argument[word] % (1ull << Action::kArrayShift);
      api.launch(action.address, action.value, action.threads, argument, stream);
    }
  }
}

void GpuRecipe::count(const Declaration* own) const {
  const u32 size = book_.member.block.size;
  const u64 bytes = std::max(form_.arrays.sends.start(size), form_.arrays.receives.start(size));
  ++book_.calls, ++book_.unswept_calls;
  book_.bytes += bytes, book_.unswept_bytes += bytes;
  book_.symmetric_calls += own[0].row == Declaration::kSymmetric || own[1].row == Declaration::kSymmetric;
  book_.export_hits += (own[0].row >= 0) + (own[1].row >= 0 && own[1].address != own[0].address);
}

// After a failure a finished call proves nothing, and the ledger decides when to let go.
void GpuRecipe::sweep() const {
  if (book_.unswept_calls < kSweepCalls && book_.unswept_bytes < kSweepBytes) return;
  book_.unswept_calls = book_.unswept_bytes = 0;
  const u64 finished = book_.flights.count_finished(book_.flights.added() - 1);
  if (!book_.member.block.halted()) book_.flights.land(finished);
}

}  // namespace clique
