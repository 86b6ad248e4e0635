// The few driver calls that the extension makes itself. The device's runtime gives their
// addresses, so nothing here links against a driver.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <string>

#include "core/gil.h"

namespace clique {

namespace nb = nanobind;

struct IpcHandle {
  u8 bytes[64];
};

// The driver's CUstreamBatchMemOpParams.
struct WordOperation {
  enum : u64 { kWrite32 = 2, kWait64 = 4, kWrite64 = 5 };
  u64 operation, address, value, flags = 0, unused[2] = {};
};

// The driver's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  u64 id, values[8];
};
struct LaunchConfig {
  u32 blocks[3], threads[3], shared_bytes;
  u64 stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

// In the order of `_ENTRY_POINTS` in `_runtime/cuda.py`. Each returns 0 for success.
struct EntryPoints {
  int (*current_context)(u64* context);
  int (*push_context)(u64 context);
  int (*pop_context)(u64* context);
  int (*exchange_capture_mode)(int* mode);
  int (*is_capturing)(u64 stream, int* status);
  int (*stream_id)(u64 stream, u64* id);
  int (*pointer_attribute)(void* value, int attribute, u64 address);
  int (*create_event)(u64* event, u32 flags);
  int (*destroy_event)(u64 event);
  int (*record)(u64 event, u64 stream);
  int (*query)(u64 event);
  int (*wait)(u64 stream, u64 event, u32 flags);
  int (*launch)(const LaunchConfig* config, u64 function, void** arguments, void** unused);
  int (*write_word)(u64 stream, u64 address, u32 value, u32 flags);
  int (*wait_for_word)(u64 stream, u64 address, u64 value, u32 flags);
  int (*wait_for_short_word)(u64 stream, u64 address, u32 value, u32 flags);
  int (*word_operations)(u64 stream, u32 count, const WordOperation* operations, u32 flags);
  int (*open_handle)(u64* address, IpcHandle handle, u32 flags);
  u64 context;
};

// Calls that can block come first. They are made without the GIL.
class DeviceApi {
 public:
  DeviceApi(const EntryPoints& driver, nb::object error_type)
      : driver_(driver), error_type_(std::move(error_type)) {}

  u64 create_event() const {
    u64 event;
    check(driver_.create_event(&event, kNoTiming), "creating an event");
    return event;
  }
  void destroy_event(u64 event) const { driver_.destroy_event(event); }
  void record(u64 event, u64 stream) const {
    check(driver_.record(event, stream), "recording an event");
  }
  void wait(u64 stream, u64 event) const {
    check(driver_.wait(stream, event, 0), "waiting for an event");
  }
  // `early` is dependent launch, for a kernel that calls `await_previous_kernel`. Clusters come with it.
  void launch(u64 function, u32 blocks, u32 threads, void* argument, u64 stream, bool early = false, u32 cluster = 1) const {
    const LaunchAttribute attributes[] = {{kDependentLaunch, {1}}, {kClusterSize, {cluster | 1ull << 32, 1}}};
    const LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, 0, stream, attributes, u32(early) + (cluster > 1)};
    check(driver_.launch(&config, function, &argument, nullptr), "launching a kernel");
  }
  void write_word(u64 stream, u64 address, u32 value) const {
    check(driver_.write_word(stream, address, value, 0), "opening a gate");
  }
  void wait_for_count(u64 stream, u64 address, u64 count) const {
    check(driver_.wait_for_word(stream, address, count, kAtLeast), "waiting for a kernel");
  }
  // The count may wrap.
  void wait_for_short_count(u64 stream, u64 address, u32 count) const {
    check(driver_.wait_for_short_word(stream, address, count, kAtLeast), "waiting for a stream");
  }

  // In one call of the driver's, or a few. Each runs after the one before.
  void queue(std::span<const WordOperation> operations, u64 stream) const {
    constexpr size_t kMost = 255;
    for (size_t start = 0; start < operations.size(); start += kMost)
      check(driver_.word_operations(stream, std::min(operations.size() - start, kMost), &operations[start], 0),
            "queueing a gate");
  }
  static WordOperation count_in(u64 address, u64 count) { return {WordOperation::kWait64, address, count, kAtLeast}; }
  static WordOperation any_bit_of(u64 address) { return {WordOperation::kWait64, address, ~0ull, kAnyBit}; }

  // 0 if it cannot be opened. It never waits for the GPU, nor for a thread that does.
  u64 open_handle(const IpcHandle& handle) const {
    u64 address;
    return driver_.open_handle(&address, handle, kLazyPeerAccess) ? 0 : address;
  }

  // For a thread that never takes the GIL: a `Selection` for the rest of its life.
  void adopt_thread() const {
    int mode = kRelaxed;
    driver_.push_context(driver_.context), driver_.exchange_capture_mode(&mode);
  }

  // Also true once the context has broken, since nothing more will run in it.
  bool done(u64 event) const { return query(event) != kNotReady; }

  bool broken(u64 any_event) const {
    const int status = query(any_event);
    return status && status != kNotReady;
  }

  // Whether this thread is on the device, and the stream runs what it is given.
  bool is_eager(u64 stream) const {
    int capturing = 0;
    if (!is_current()) return false;
    return !stream || (!driver_.is_capturing(stream, &capturing) && !capturing);
  }

  // A capture that has failed counts.
  bool is_capturing(u64 stream) const {
    int status = 0;
    if (stream) check(driver_.is_capturing(stream, &status), "looking at a stream");
    return status;
  }

  [[noreturn]] void raise(const char* text) const {
    PyErr_SetString(error_type_.ptr(), text);
    throw nb::python_error();
  }

  // Handles come back, and some name a stream of each thread's own. Ids do neither.
  u64 stream_id(u64 stream) const {
    u64 id;
    check(driver_.stream_id(stream, &id), "identifying a stream");
    return id;
  }

  u64 buffer_id(u64 address) const {
    u64 id;
    return driver_.pointer_attribute(&id, kBufferId, address) ? 0 : id;
  }

 private:
  enum { kNoTiming = 2, kAtLeast = 0, kAnyBit = 2, kRelaxed = 2, kBufferId = 7, kNotReady = 600, kLazyPeerAccess = 1 };
  enum : u64 { kClusterSize = 4, kDependentLaunch = 6 };

  friend class Selection;

  bool is_current() const {
    u64 context = 0;
    return !driver_.current_context(&context) && context == driver_.context;
  }

  int query(u64 event) const {
    int mode = kRelaxed;  // or else the query would spoil another thread's capture
    driver_.exchange_capture_mode(&mode);
    const int status = driver_.query(event);
    driver_.exchange_capture_mode(&mode);
    return status;
  }

  void check(int status, const char* doing) const {
    if (!status) return;
    nb::gil_scoped_acquire gil;
    PyErr_Format(error_type_.ptr(), "%s failed with the driver's error %d", doing, status);
    throw nb::python_error();
  }

  EntryPoints driver_;
  nb::object error_type_;
};

// Makes the device's context current. Other threads' captures, and this one's, forbid nothing
// meanwhile.
class Selection {
 public:
  explicit Selection(const DeviceApi& api) : driver_(api.driver_), pushed_(!api.is_current()) {
    if (pushed_)
      api.check(without_gil([&] { return driver_.push_context(driver_.context); }), "selecting the GPU");
    relaxed_ = !driver_.exchange_capture_mode(&mode_);
  }
  Selection(const Selection&) = delete;
  ~Selection() {
    if (relaxed_) driver_.exchange_capture_mode(&mode_);
    if (u64 popped; pushed_) without_gil([&] { driver_.pop_context(&popped); });
  }

 private:
  const EntryPoints& driver_;
  const bool pushed_;
  bool relaxed_;
  int mode_ = DeviceApi::kRelaxed;
};

}  // namespace clique
