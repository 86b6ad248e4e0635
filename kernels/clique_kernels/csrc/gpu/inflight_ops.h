// The eager GPU calls that may still be running, oldest first. Each runs after the one before,
// whichever streams they are on. The GIL guards the members, and one thread at a time adds calls.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "gpu/device_api.h"
#include "gpu/kernel_arguments.h"

namespace clique {

// An input that a call writes over.
struct Overwritten {
  nb::object array;  // or a weak reference to a tensor's storage
  u64 address;       // where it was
  Axes axes;         // only with a storage
};

struct InflightOp {
  // As `InflightOps.sweep` gives it in `_host.pyi`.
  nb::tuple to_python() const {
    nb::list all, in_place;
    for (const nb::object& each : held) all.append(each);
    for (const auto& each : overwritten)
      if (each) in_place.append(nb::make_tuple(each->array, each->address, each->axes, in_rounds, copied_back));
    return nb::make_tuple(seq, nb::bytes(&signature, sizeof signature), all, in_place);
  }

  u32 seq = 0;
  Signature signature{};
  std::vector<nb::object> held{}; // what the call uses
  u64 event = 0;                 // recorded after it, unless its last kernel announces its end
  std::optional<Overwritten> overwritten[2]{};  // x, and a norm's residual
  bool in_rounds = false;
  bool copied_back = false;  // a kernel writes them whatever has happened
};

// Call n, counted from 1, announces its end by storing n in a word of pinned memory.
struct CompletionWord {
  const u64* on_host;
  u64 on_device;
};

class InflightOps {
 public:
  InflightOps(DeviceApi api, CompletionWord word) : api(std::move(api)), word_(word) {
    any_event_ = without_gil([&] { return this->api.create_event(); });
    spare_events_.push_back(any_event_);
  }

  // Holds the stream for the last call.
  void follow(u64 stream) {
    followed_id_ = api.stream_id(stream);
    if (const u64 event = replays_event) return without_gil([&] { api.wait(stream, event); });
    if (queue.empty() || followed_id_ == last_stream_id_) return;
    const u64 event = queue.back().event, serial = added();
    without_gil([&] {
      if (event) api.wait(stream, event);
      else api.wait_for_count(stream, word_.on_device, serial);
    });
  }

  // Notes a call that has been queued, whether wholly or not, and records an event after it.
  void add(InflightOp&& op, u64 stream) {
    if (spare_events_.empty()) spare_events_.push_back(without_gil([&] { return api.create_event(); }));
    const u64 event = op.event = spare_events_.back();
    spare_events_.pop_back();
    try {
      without_gil([&] { api.record(event, stream); });
    } catch (...) {
      push(std::move(op));
      throw;
    }
    push(std::move(op));
    lead_replays(stream);
  }

  // Holds the replays that are launched from now on for the stream.
  void lead_replays(u64 stream) const {
    if (const u64 event = replays_event) without_gil([&] { api.record(event, stream); });
  }

  // Without an event, the call's last kernel must have the serial number `added() + 1`.
  void push(InflightOp&& op) {
    last_stream_id_ = followed_id_;
    queue.push_back(std::move(op));
  }

  u64 added() const { return completed + queue.size(); }

  // How many of the first `among` calls have finished. They do so in order.
  u64 count_finished(u64 among) {
    u64 finished = std::clamp(load_acquire(*word_.on_host), completed, std::max(among, completed));
    while (finished < among) {
      const u64 middle = (finished + among) / 2, event = queue[middle - completed].event;
      if (event && without_gil([&] { return api.done(event); })) finished = middle + 1;
      else among = middle;
      finished = std::max(finished, completed);  // another thread may have swept meanwhile
    }
    return finished;
  }

  // In a context that has broken, no kernel will announce anything.
  bool broken() const { return without_gil([this, event = any_event_] { return api.broken(event); }); }

  // Takes the first `count` calls off. Letting go of what they hold can run any Python code.
  std::vector<InflightOp> retire(u64 count) {
    std::vector<InflightOp> retired;
    for (; completed < count; ++completed) {
      if (queue.front().event) spare_events_.push_back(queue.front().event);
      retired.push_back(std::move(queue.front()));
      queue.pop_front();
    }
    return retired;
  }

  void close() {
    const std::vector<u64> events = std::exchange(spare_events_, {});
    without_gil([&] {
      for (u64 event : events) api.destroy_event(event);
    });
  }

  const DeviceApi api;
  std::deque<InflightOp> queue;
  u64 completed = 0;
  u64 replays_event = 0;  // while there are graphs: every call and replay waits for it, and records it

 private:
  const CompletionWord word_;
  std::vector<u64> spare_events_;
  u64 any_event_ = 0, followed_id_ = 0, last_stream_id_ = 0;
};

}  // namespace clique
