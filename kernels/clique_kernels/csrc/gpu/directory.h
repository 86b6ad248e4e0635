// How a rank tells its peers where an array is. `_gpu/exports.py` makes and evicts the exports, and
// this mirrors those that are in use.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "gpu/ipc_tables.h"

namespace clique {

using Held = std::vector<nb::object>;  // what must outlive a call

// Memory that all ranks have mapped: each has one copy after another from a base of its own.
struct SharedRegion {
  u64 id;
  std::vector<u64> bases;
  u64 stride;
  bool captured = false;  // a graph has told peers of it
};

// Where some contiguous memory is.
struct BufferDesc {
  u64 address = 0;  // for its owner
  u64 locator = 0;  // in an export; or an offset from the region's base
  SharedRegion* region = nullptr;
};

// What a rank wants of a buffer.
struct Sharing {
  u64 importers;  // the ranks in other contexts that will use it
  bool captured;
  nb::handle array = nb::none();  // or none for staging, which is always shared
};

class Directory {
 public:
  Directory(DeviceApi api, IpcTables tables, u32 rank) : api_(std::move(api)), tables_(tables), rank_(rank) {}

  void add_region(SharedRegion region) { regions_[region.id] = std::move(region); }
  // Returns whether a graph may still use it.
  bool drop_region(u64 id);

  // An entry holds its export, so the table calls this before it gives any up.
  void clear() { const auto old = std::exchange(exports_, {}); }

  // Nothing if it must be staged.
  std::optional<BufferDesc> declare(nb::handle exports, u64 address, u64 bytes, const Sharing& sharing, Held& held);

  // For a rank in another context.
  u64 locator(const BufferDesc& buffer, u32 importer) const {
    if (buffer.region) return kIsAddress | (buffer.region->bases[importer] + buffer.locator);
    return buffer.locator ? tables_.resolve(importer, rank_, buffer.locator) : kIsAddress;
  }

  bool is_mapped(u32 importer, u32 owner, u64 locator) const { return tables_.resolve(importer, owner, locator) & kIsAddress; }

  // The names of the exports that it holds, least recently used first.
  std::vector<u64> exports_by_use() const;

  u64 export_hits = 0;

 private:
  struct Entry {
    u64 name, importers, base, piece_bytes;
    std::vector<u64> buffers;  // the ids of its pieces
    nb::object use;
    u64 last_hit;
  };

  bool covers(const Entry& entry, u64 address, u64 bytes) const;

  const DeviceApi api_;
  const IpcTables tables_;
  const u32 rank_;
  std::map<u64, SharedRegion> regions_;
  std::map<u64, Entry> exports_;  // by the buffer id of an array's first byte
};

}  // namespace clique
