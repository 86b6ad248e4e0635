// Maps what peers export to this rank, and follows what they withdraw.
//
// Kernels wait for these mappings, while the program may be blocked in any CUDA call with the GIL.
// So a thread that needs no GIL opens IPC handles. Closing one waits for the GPU, and descriptors
// come from the daemon: `_gpu/imports.py` does both.
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "gpu/ipc_tables.h"

namespace clique {

struct Import {
  u32 owner;
  u64 name = 0;
  u64 opened = 0;        // the address, of an IPC handle that must be closed
  bool pending = false;  // its descriptors have yet to be mapped
};

// No method needs the GIL.
class Importer {
 public:
  // `own_process` has the peers whose addresses are good here too.
  Importer(DeviceApi api, Block& block, IpcTables tables, u64 own_process);
  ~Importer() { stop(); }
  void stop();

  // Answers every export that has an IPC handle, and notes those that are withdrawn.
  void serve();

  void answer(u32 owner, u64 name, u64 value);
  std::vector<Import> pending();
  std::vector<Import> take_withdrawn();

  // Tells the owner of a withdrawn export that its memory is no longer mapped.
  void forget(u32 owner, u64 name);

  const IpcTables tables;
  Block& block;
  std::atomic<u64> opened = 0;

 private:
  void run();
  void start_import(Import& import, u32 row, u32 generation);

  const DeviceApi api_;
  const u64 own_process_;
  std::mutex mutex_;
  std::vector<Import> imports_, withdrawn_;  // the first by owner and row
  std::atomic<bool> stopping_ = false;
  const pid_t pid_ = getpid();
  std::unique_ptr<std::thread> thread_;
};

}  // namespace clique
