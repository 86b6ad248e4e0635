// What Python's handle caches have lately answered, for calls that do not go through Python.
// An entry holds its export or mapping, so the caches clear this before they give any up.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "device_api.h"

namespace clique {

// Where a rank says that an array is: `Declaration` in `_gpu/handles.py`.
struct Declaration {
  static constexpr i32 kSymmetric = -1, kPlain = -2;
  u64 address = 0, offset = 0, key = 0;
  i32 row = kPlain;
  u32 is_new = 0;
};

class Directory {
 public:
  // `bytes` is given for symmetric memory, which is found by address and not by buffer id.
  void add_own(u64 key, i32 row, u64 base, u64 bytes, nb::object keep) {
    (row == Declaration::kSymmetric ? regions_ : exports_)
        .try_emplace(key, Entry{base, bytes, row, std::move(keep)});
  }

  void add_peers(u32 rank, u64 key, i32 row, u64 base, nb::object keep) {
    imports_.try_emplace({rank, key, row}, Entry{base, 0, row, std::move(keep)});
  }

  void clear() { const Directory old = std::exchange(*this, {}); }

  // Both of these add to `held` what must outlive the call, and give address 0 for a miss.
  Declaration declare(const DeviceApi& api, u64 address, u64 bytes,
                      std::vector<nb::object>& held) const {
    for (const auto& [key, region] : regions_)
      if (address >= region.base && address + bytes <= region.base + region.bytes)
        return {address, address - region.base, key, region.row};
    const auto found = exports_.find(api.buffer_id(address));
    if (found == exports_.end()) return {};
    held.push_back(found->second.keep);
    return {address, address - found->second.base, found->first, found->second.row};
  }

  u64 reach(u32 rank, const Declaration& declared, std::vector<nb::object>& held) const {
    const auto found = imports_.find({rank, declared.key, declared.row});
    if (found == imports_.end()) return 0;
    held.push_back(found->second.keep);
    return found->second.base + declared.offset;
  }

 private:
  struct Entry {
    u64 base, bytes;
    i32 row;
    nb::object keep;
  };
  std::map<u64, Entry> regions_, exports_;
  std::map<std::tuple<u32, u64, i32>, Entry> imports_;
};

}  // namespace clique
