// Where a clique's ranks offer each other GPU memory, in host memory that all of them map. An owner
// fills a row of its exports, and each rank that the row names maps the memory and answers.
#pragma once

#include "core/block.h"
#include "cuda/arguments.cuh"
#include "gpu/device_api.h"

namespace clique {

// Only `offered` and its handles change during a generation.
struct ExportRow {
  enum : u32 { kIpc, kGpuDescriptors, kHostDescriptor };
  u32 generation;  // 0 while the row is empty
  u32 offered;     // pieces so far, for a kind that has descriptors
  u32 kind;
  u32 awaited;  // kernels wait for its descriptors to be mapped
  u64 importers;  // a bit mask
  u64 base;       // for its owner
  u64 pieces, piece_bytes;
  IpcHandle handle;  // or the daemon's handles for the latest pieces
};

class IpcTables {
 public:
  // Futexes, which count the changes that a rank's threads should see.
  enum Bell { kImportThread, kReclaimer };

  static constexpr u64 bytes_per_rank(u32 size) { return sizeof(Exports) + size * ALL_EXPORT_ROWS * sizeof(u64); }

  IpcTables(u64 address, u32 size)
      : answers_(reinterpret_cast<u64*>(address)),
        exports_(reinterpret_cast<Exports*>(answers_ + size * size * ALL_EXPORT_ROWS)), size_(size) {}

  ExportRow& row(u32 owner, u32 row) const { return exports_[owner].rows[row]; }
  u64& answer(u32 importer, u32 owner, u32 row) const { return answers_[(importer * size_ + owner) * ALL_EXPORT_ROWS + row]; }
  u32& bell(u32 rank, Bell which) const { return exports_[rank].bells[which]; }

  // An export's name is a locator of its start.
  static u64 name(u32 generation, u32 row) { return u64(generation) << kGenerationShift | u64(row) << kRowShift; }
  static u32 generation_in(u64 word) { return word >> kGenerationShift; }
  static u32 row_in(u64 locator) { return locator % (1ull << kGenerationShift) >> kRowShift; }

  // 0 if there is none yet.
  u64 answer_to(u32 importer, u32 owner, u64 locator) const {
    const u64 word = load_acquire(answer(importer, owner, row_in(locator)));
    return generation_in(word) == generation_in(locator) ? word % (1ull << kGenerationShift) : 0;
  }

  // The same locator, or an address if the importer has given one.
  u64 resolve(u32 importer, u32 owner, u64 locator) const {
    const u64 base = locator & kIsAddress ? 0 : answer_to(importer, owner, locator);
    return base >= kLeastAddress ? kIsAddress | (base + locator % (1ull << kRowShift)) : locator;
  }

  void ring(u64 ranks, Bell which) const {
    for_each_rank(ranks, [&](u32 rank) {
      __atomic_fetch_add(&bell(rank, which), 1, __ATOMIC_ACQ_REL);
      futex_wake_all(bell(rank, which));
    });
  }

 private:
  struct Exports {
    u32 bells[2];
    ExportRow rows[ALL_EXPORT_ROWS];
  };

  u64* const answers_;
  Exports* const exports_;
  const u32 size_;
};

}  // namespace clique
