#include "gpu/directory.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace clique {

bool Directory::drop_region(u64 id) {
  const auto old = regions_.extract(id);
  return old && old.mapped().captured;
}

std::optional<BufferDesc> Directory::declare(nb::handle exports, u64 address, u64 bytes, const Sharing& sharing, Held& held) {
  if (!bytes) return BufferDesc{};
  for (auto& [id, region] : regions_) {
    const u64 base = region.bases[rank_], own = base + rank_ * region.stride;
    if (address < own || address + bytes > own + region.stride) continue;
    region.captured |= sharing.captured;
    return BufferDesc{address, address - base, &region};
  }
  if (!sharing.importers) return BufferDesc{address};
  const u64 buffer = api_.buffer_id(address);
  auto found = exports_.find(buffer);
  // A capture goes to Python, which lets peers map the memory first.
  if (found != exports_.end() && !sharing.captured && !(sharing.importers & ~found->second.importers) &&
      covers(found->second, address, bytes)) {
    found->second.last_hit = ++export_hits;
  } else {
    const nb::object made = exports.attr("find")(address, bytes, sharing.importers, sharing.array, sharing.captured);
    if (made.is_none()) return {};
    auto [name, importers, base, piece_bytes, buffers, use] = nb::cast<std::tuple<u64, u64, u64, u64, std::vector<u64>, nb::object>>(made);
    held.push_back(use);
    exports_.insert_or_assign(buffer, Entry{name, importers, base, piece_bytes, std::move(buffers), use, export_hits});
    return BufferDesc{address, name + (address - base)};
  }
  held.push_back(found->second.use);
  return BufferDesc{address, found->second.name + (address - found->second.base)};
}

// An allocator may unmap any piece, and later map other memory at its address.
bool Directory::covers(const Entry& entry, u64 address, u64 bytes) const {
  if (address < entry.base) return false;
  if (entry.buffers.size() == 1) return address - entry.base + bytes <= entry.piece_bytes;
  const u64 last = (address + bytes - 1 - entry.base) / entry.piece_bytes;
  if (last >= entry.buffers.size()) return false;
  for (u64 piece = (address - entry.base) / entry.piece_bytes + 1; piece <= last; ++piece)
    if (api_.buffer_id(entry.base + piece * entry.piece_bytes) != entry.buffers[piece]) return false;
  return true;
}

std::vector<u64> Directory::exports_by_use() const {
  std::multimap<u64, u64> by_hit;
  for (const auto& [buffer, entry] : exports_) by_hit.emplace(entry.last_hit, entry.name);
  std::vector<u64> names;
  for (const auto& [hit, name] : by_hit) names.push_back(name);
  return names;
}

}  // namespace clique
