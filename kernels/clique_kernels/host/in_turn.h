// A whole call that Python does not take step by step.
#pragma once

#include "member.h"

namespace clique {

// Gives the call the next number, and runs `body` with its finished signature.
template <class Body>
void in_turn(Member& member, Signature call, Body body) {
  call.call = member.turns.take();
  struct Finish {
    Turns& turns;
    u64 call;
    ~Finish() { turns.finish(call); }
  } finish{member.turns, call.call};
  member.begin(call);
  try {
    body(call);
  } catch (const std::exception&) {
    member.abort("interrupted in the middle of a call");
    throw;
  }
}

}  // namespace clique
