// How a rank tells its peers where an array is, and how they get an address for it. IPC handles are
// opened and evicted by `_gpu/handles.py`, whose tables this mirrors.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "gpu/device_api.h"

namespace clique {

using Held = std::vector<nb::object>;  // what must outlive a call

struct BufferDesc {
  static constexpr i32 kSymmetric = -1, kPlain = -2;
  u64 address = 0;  // for its owner; 0 if the owner must stage it
  u64 offset = 0;   // in its allocation
  u64 key = 0;      // the allocation's buffer id, or its region's id
  i32 row = kPlain;  // in the owner's export table
  u32 is_new = 0;    // no collective has had the ranks open it yet
};

class Directory {
 public:
  Directory(DeviceApi api, u32 rank) : api_(std::move(api)), rank_(rank) {}

  // Rank r's copy starts at base + r * stride.
  void add_region(u64 id, u64 base, u64 stride, nb::object keep) { regions_[id] = {base, stride, 0, keep}; }
  void drop_region(u64 id) { const auto old = regions_.extract(id); }

  // An entry holds its export or mapping, so the tables call this before they give any up.
  void clear() { const auto old = std::pair(std::exchange(exports_, {}), std::exchange(imports_, {})); }

  // Of contiguous memory. `across` is whether a rank in another context will use it.
  BufferDesc declare(nb::handle handles, u64 address, u64 bytes, bool across, Held& held);

  // This rank's address for an array in another context, or 0 if there can be none.
  u64 reach(nb::handle handles, u32 owner, const BufferDesc& buffer, Held& held);

  // The buffer ids of the exports that it holds, least recently used first.
  std::vector<u64> exports_by_use() const;

  u64 export_hits = 0;

 private:
  struct Entry {
    u64 base, stride;
    i32 row;
    nb::object keep;
    u64 last_hit = 0;
  };

  const DeviceApi api_;
  const u32 rank_;
  std::map<u64, Entry> regions_, exports_;
  std::map<std::tuple<u32, u64, i32>, Entry> imports_;
};

}  // namespace clique
