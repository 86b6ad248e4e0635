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
  u32 seq;   // the call's number
  u32 one_gpu;  // all ranks' kernels and workspaces are on this one
  u32 tag;      // a hash of the call's signature: a flag that does not carry it opens nothing
  u32 unused;
};

// Each of these starts with a DeviceComm, or on the device with a class that adds methods to one.

// Of a kernel that touches no array but its own rank's.
template <class Comm>
struct LocalArguments {
  Comm comm;
  const u8* source;
  u8* target;
  u64 bytes;
  u64 serial;  // see completion.cuh
};

// Contiguous rows that are added to a residual and normalised: see `norm.cuh`.
struct NormRows {
  const u8* source;
  u8 *target, *residual;
  const u8* weight;
  u8 *values, *scales;  // E4M3 and float32; or null
  u64 rows, hidden;
  float eps, weight_offset;
};

template <class Comm>
struct NormArguments {
  Comm comm;
  NormRows norm;
  u64 serial;  // see completion.cuh
  u32 split;   // a row takes a cluster of 2^split blocks
};

template <class Comm>
struct BarrierArguments {
  Comm comm;
  u64 peers;   // that come through gates, as a bit mask
  u64 serial;  // see completion.cuh
};

// A locator tells one rank where an array is. With kIsAddress it is that rank's address for it.
// Otherwise it has, from the top, the generation and the row of an export of the array's owner, and
// an offset in that. It is never 0.
constexpr u64 kIsAddress = 1ull << 63;
constexpr u32 kGenerationShift = 48, kRowShift = 39;

// A rank answers an export with its generation, and below that one of these.
constexpr u64 kCannotMap = 1;
constexpr u64 kPiecesMapped = 2;        // plus their number, while there are more to come
constexpr u64 kLeastAddress = 1 << 24;  // and any from here on is where it has mapped the memory

struct RankRange {
  u16 first, count;  // a count of 0 stands for the rank that a piece is named after
};

// Kernels read their arguments through a cold cache, so a small clique's rows are side by side.
struct ArrayTable {
  struct Row {
    u64 arrays[2];  // a rank's source and target
    u64 start;      // of a piece, which ends where the next starts
  } rows[kMaxRanks + 1];
};

// For each piece, the sources are combined in rank order and go to every target. A range of ranks
// has the piece at its `start`, and a piece's own rank has it at the start of its array.
struct Work {
  RankRange ends[2];  // the sources and the targets
  RankRange pieces;   // in an all_to_all, the tables: one for each taker
  u16 counts[2];  // of a piece's sources, and of its targets
  u16 skipped;    // a rank that is no target, though it is in the range; or kMaxRanks
  u16 exchanges;  // it is an all_to_all
};

template <class Comm>
struct MoveArguments {
  Comm comm;
  const u64* answers;  // to all ranks' exports, in host memory: by importer, owner and row
  u64 serial;          // see completion.cuh
  u64 bytes;           // about how many the call moves
  u64 at_gates;        // of `gate_check`: the peers that come through gates, as a bit mask
  u32 is_met;          // of `move`: the kernel before it has made its tables, or else it uses `table`
  u32 spins;           // of `move`: it ends by meeting the peers
  Work work;
  // To meet the peers, `arrays` holds the locators of this rank's arrays for each rank. In an
  // all_to_all a peer gets the locator of its piece, and in the place of a target's, its length.
  ArrayTable table;
};

// What the blocks of one `transfer` share. All zero between launches.
struct TransferScratch {
  u32 started, finished;
  u64 verdict;  // with kIsAddress, the peer's array; or else 1, if there is nothing to copy
  P2pSlot* partner;
};

template <class Comm>
struct TransferArguments {
  Comm comm;
  const u64* answers;  // as above
  P2pSlot *own, *peers_slots;
  TransferScratch* scratch;
  u8* array;
  u64 bytes, serial;
  u32 peer;
  u16 sends, captured;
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
