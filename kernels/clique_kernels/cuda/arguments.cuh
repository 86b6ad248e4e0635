// The arguments of the collectives' kernels. The extension includes this too, and fills them.
#pragma once

#include "layout.h"
#include "shapes.h"

namespace clique {

struct DeviceComm {
  // In host memory. A read takes a microsecond and reads of one word queue up, so few threads look.
  Header* control;
  u8* workspaces;
  u64 stride;
  u32 rank, size;
  u32 ticket;   // names the call: a flag that does not carry it opens nothing
  u32 one_gpu;  // all ranks' kernels and workspaces are on this one
};

// Each of these starts with a DeviceComm, or on the device with a class that adds methods to one.

// Of a kernel that touches no array but its own rank's.
template <class Comm>
struct LocalArguments {
  Comm meeting;
  const u8* source;
  u8* target;
  u64 bytes;
  u64 serial;  // see landing.cuh
};

template <class Comm>
struct BarrierArguments {
  Comm meeting;
  u64 at_gates;  // the peers that come through gates, as a bit mask
};

struct Move {
  u64 bytes;
  u16 first;  // in `pointers`, where the sources are followed by the targets
  u16 sources, targets;
  u16 aligned;  // all of them, to a pack
};

template <class Comm>
struct MoveArguments {
  Comm meeting;
  u32 count;
  u32 then_meet;  // of `move`
  Move moves[MAX_MOVES];
  u8* pointers[2 * kMaxRanks];
  u64 serial;  // see landing.cuh
};

struct Axis {
  u64 length;
  i64 stride;  // in bytes
};

// Lengths and positions count units, which are as large as all the alignments allow.
struct Strided {
  u8* array;
  u8* packed;
  u64 start, count;
  u32 unit, unpack;
  u64 axis_count;
  Axis axes[MAX_AXES];  // the fastest first
};

}  // namespace clique
