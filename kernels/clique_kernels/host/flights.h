// The eager GPU calls that may still be running, oldest first. Each runs after the one before,
// whichever streams they are on. The GIL guards the members, and one thread at a time adds calls.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "device_api.h"
#include "gil.h"

namespace clique {

struct Flight {
  u32 ticket = 0;
  Signature signature{};
  std::vector<nb::object> held;  // what the call uses
  u64 event = 0;                 // recorded after it
};

class Flights {
 public:
  explicit Flights(DeviceApi api) : api(std::move(api)) {}

  // Holds the stream for the last call.
  void follow(u64 stream) {
    const u64 id = api.stream_id(stream);
    if (!queue.empty() && id != last_stream_id_) {
      const u64 event = queue.back().event;
      LazyGilRelease gil;
      gil.before_blocking();
      api.wait(stream, event);
    }
    followed_id_ = id;
  }

  // Runs `launch` without the GIL, and notes the call, also if that throws.
  template <class Launch>
  void add(Flight&& flight, u64 stream, Launch launch) {
    if (!spare_events_.empty()) {
      flight.event = spare_events_.back();
      spare_events_.pop_back();
    }
    std::exception_ptr failure;
    try {
      LazyGilRelease gil;
      gil.before_blocking();
      if (!flight.event) flight.event = api.create_event();
      try {
        launch();
      } catch (const nb::python_error&) {
        failure = std::current_exception();
      }
      api.record(flight.event, stream);
    } catch (const nb::python_error&) {
      if (!failure) failure = std::current_exception();
    }
    last_stream_id_ = followed_id_;
    queue.push_back(std::move(flight));
    if (failure) std::rethrow_exception(failure);
  }

  u64 added() const { return landed + queue.size(); }

  // How many of the first `among` calls have finished. They do so in order.
  u64 count_finished(u64 among) {
    u64 finished = landed;
    while (finished < among) {
      const u64 middle = (finished + among) / 2, event = queue[middle - landed].event;
      bool done;
      {
        LazyGilRelease gil;
        gil.before_blocking();
        done = api.done(event);
      }
      if (done) finished = middle + 1;
      else among = middle;
      finished = std::max(finished, landed);  // another thread may have swept meanwhile
    }
    return finished;
  }

  // Takes the first `count` calls off. Letting go of what they hold can run any Python code.
  std::vector<Flight> land(u64 count) {
    std::vector<Flight> flights;
    for (; landed < count; ++landed) {
      if (queue.front().event) spare_events_.push_back(queue.front().event);
      flights.push_back(std::move(queue.front()));
      queue.pop_front();
    }
    return flights;
  }

  void close() {
    const std::vector<u64> events = std::exchange(spare_events_, {});
    LazyGilRelease gil;
    gil.before_blocking();
    for (u64 event : events) api.destroy_event(event);
  }

  const DeviceApi api;
  std::deque<Flight> queue;
  u64 landed = 0;

 private:
  std::vector<u64> spare_events_;
  u64 followed_id_ = 0, last_stream_id_ = 0;
};

}  // namespace clique
