#include "gpu/directory.h"

#include <nanobind/stl/tuple.h>

#include <algorithm>

namespace clique {

BufferDesc Directory::declare(nb::handle handles, u64 address, u64 bytes, bool across, Held& held) {
  if (!bytes) return {};
  for (const auto& [id, region] : regions_) {
    const u64 own = region.base + rank_ * region.stride;
    if (address >= own && address + bytes <= own + region.stride)
      return {address, address - own, id, BufferDesc::kSymmetric};
  }
  if (!across) return {address};
  const u64 buffer = api_.buffer_id(address);
  if (const auto found = exports_.find(buffer); found != exports_.end()) {
    found->second.last_hit = ++export_hits;
    held.push_back(found->second.keep);
    return {address, address - found->second.base, buffer, found->second.row};
  }
  const nb::object made = handles.attr("export")(address);
  if (made.is_none()) return {};
  const auto [base, row, is_new, use] = nb::cast<std::tuple<u64, i32, bool, nb::object>>(made);
  held.push_back(use);
  if (!is_new) exports_[buffer] = {base, 0, row, use, export_hits};
  return {address, address - base, buffer, row, is_new};
}

std::vector<u64> Directory::exports_by_use() const {
  std::vector<u64> buffers;
  for (const auto& [buffer, entry] : exports_) buffers.push_back(buffer);
  std::ranges::sort(buffers, {}, [&](u64 buffer) { return exports_.at(buffer).last_hit; });
  return buffers;
}

u64 Directory::reach(nb::handle handles, u32 owner, const BufferDesc& buffer, Held& held) {
  if (buffer.row == BufferDesc::kSymmetric) {
    const auto found = regions_.find(buffer.key);
    if (found == regions_.end()) return 0;
    held.push_back(found->second.keep);
    return found->second.base + owner * found->second.stride + buffer.offset;
  }
  if (buffer.row < 0) return 0;
  const std::tuple key(owner, buffer.key, buffer.row);
  auto found = imports_.find(key);
  if (found == imports_.end()) {
    const nb::object mapping = handles.attr("open")(owner, buffer.row, buffer.key, buffer.address - buffer.offset);
    if (mapping.is_none()) return 0;
    const u64 base = nb::cast<u64>(mapping.attr("base"));
    found = imports_.try_emplace(key, Entry{base, 0, buffer.row, mapping}).first;
  }
  held.push_back(found->second.keep);
  return found->second.base + buffer.offset;
}

}  // namespace clique
