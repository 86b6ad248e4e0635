// Points in streams, which other streams can be held for.
//
// A stream that waits for an event keeps its process's time slice, for 2 ms, even if the event is
// behind a gate that only another process can open. One that waits for a word gives the slice up.
// So where processes are time-sliced, a stream counts its markers in a word, and others wait for
// that first. The order still rests on the event.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "gpu/device_api.h"
#include "core/gil.h"

namespace clique {

// The GIL guards the table. Words are never reused, so later streams do without.
class Streams {
 public:
  struct Counter {
    explicit Counter(u64 word) : word(word) {}
    const u64 word;
    std::mutex mutex;  // so that the counts are queued in order
    u32 count = 0;
  };

  explicit Streams(DeviceApi api) : api(std::move(api)) {}
  Streams(const Streams&) = delete;

  void count_markers_in(u64 words, size_t count) { words_ = words, room_ = count; }

  Counter* counter(u64 stream) {
    if (!room_ || !api.is_eager(stream)) return nullptr;
    const u64 id = api.stream_id(stream), next = words_ + sizeof(u32) * counters_.size();
    if (counters_.size() == room_ && !counters_.contains(id)) return nullptr;
    return &counters_.try_emplace(id, next).first->second;
  }

  const DeviceApi api;
  std::vector<u64> spare_events;  // recording one again does not disturb those that wait for it

 private:
  u64 words_ = 0;
  size_t room_ = 0;
  std::unordered_map<u64, Counter> counters_;  // by stream id
};

class Marker {
 public:
  explicit Marker(nb::handle streams) : owner_(nb::borrow(streams)), streams_(nb::cast<Streams&>(streams)) {}
  Marker(const Marker&) = delete;
  ~Marker() {
    if (event_) streams_.spare_events.push_back(event_);
  }

  void record(u64 stream) {
    const DeviceApi& api = streams_.api;
    const Selection selection(api);
    counter_ = streams_.counter(stream);
    if (auto& spare = streams_.spare_events; !spare.empty()) event_ = spare.back(), spare.pop_back();
    without_gil([&] {
      api.record(event_ ? event_ : event_ = api.create_event(), stream);
      if (!counter_) return;
      const std::lock_guard lock(counter_->mutex);
      api.write_word(stream, counter_->word, count_ = ++counter_->count);
    });
  }

  bool done() const {
    const Selection selection(streams_.api);
    return without_gil([&] { return streams_.api.done(event_); });
  }

  void hold(u64 stream) const {
    const DeviceApi& api = streams_.api;
    const Selection selection(api);
    const bool counted = counter_ && api.is_eager(stream);
    without_gil([&] {
      if (counted) api.wait_for_short_count(stream, counter_->word, count_);
      api.wait(stream, event_);
    });
  }

 private:
  nb::object owner_;
  Streams& streams_;
  u64 event_ = 0;
  Streams::Counter* counter_ = nullptr;
  u32 count_ = 0;
};

}  // namespace clique
