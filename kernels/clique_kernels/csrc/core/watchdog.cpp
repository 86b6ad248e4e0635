#include "core/watchdog.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <csignal>
#include <future>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

#include "core/clock.h"

namespace clique {
namespace {

constexpr int kIdleTickMs = kLongestTickNs / 1'000'000 * 4 / 5;

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd(fd) {
    if (fd < 0) throw std::system_error(errno, std::generic_category());
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(fd); }

  const int fd;
};

robust_list* link_of(Block& block) { return reinterpret_cast<robust_list*>(&block.me.life_link); }

}  // namespace

// It exists while it has a rank to look after.
class Watchdog {
 public:
  static inline Watchdog* instance = nullptr;

  Watchdog() {
    poll_for(event_.fd, 0, EPOLLIN);
    std::promise<u32> started;
    std::future<u32> thread_id = started.get_future();
    thread_ = std::thread(&Watchdog::run, this, std::move(started));
    thread_id_ = thread_id.get();
  }

  ~Watchdog() {
    stopping_ = true;
    eventfd_write(event_.fd, 1);
    thread_.join();
  }

  void add(Watched& rank, const std::map<u32, int>& pidfds) {
    std::lock_guard lock(mutex_);
    Block& block = rank.block_;
    ranks_.push_back(&rank);
    link_of(block)->next = lives_.list.next;
    store_release(lives_.list.next, link_of(block));
    store_release(block.me.life, thread_id_);
    for (const u64 id : rank.processes_) ++processes_[id].users;
    for (const auto& [peer, fd] : pidfds) {
      const u64 id = rank.processes_.at(peer);
      std::optional<Descriptor>& pidfd = processes_[id].pidfd;
      if (pidfd || id == rank.processes_[block.rank]) continue;
      poll_for(pidfd.emplace(fcntl(fd, F_DUPFD_CLOEXEC, 0)).fd, id, EPOLLIN | EPOLLONESHOT);
    }
    mark_ended(rank);
  }

  // Returns whether any rank is left.
  bool remove(Watched& rank) {
    std::lock_guard lock(mutex_);
    // Peers can write the links, so the neighbours are found here.
    const auto at = std::ranges::find(ranks_, &rank);
    robust_list* const before = at + 1 == ranks_.end() ? &lives_.list : link_of(at[1]->block_);
    store_release(before->next, at == ranks_.begin() ? &lives_.list : link_of(at[-1]->block_));
    ranks_.erase(at);
    for (const u64 id : rank.processes_) {
      Process& process = processes_[id];
      if (--process.users) continue;
      // A forked child may still have a copy, which would keep it in the set.
      if (process.pidfd) epoll_ctl(epoll_.fd, EPOLL_CTL_DEL, process.pidfd->fd, nullptr);
      processes_.erase(id);
    }
    return !ranks_.empty();
  }

  void watch_device(Watched& rank) {
    std::lock_guard lock(mutex_);
    rank.gates_.emplace(rank.block_).tick();
    eventfd_write(event_.fd, 1);
  }

  // In a forked child. The mutex may be held for good, but only a thread with the GIL changes this.
  void close_descriptors() {
    processes_.clear();
    close(epoll_.fd), close(event_.fd);
  }

 private:
  struct Process {
    std::optional<Descriptor> pidfd;
    size_t users = 0;
    bool ended = false;
  };

  void poll_for(int fd, u64 process, u32 events) {
    epoll_event event{events, {.u64 = process}};
    if (epoll_ctl(epoll_.fd, EPOLL_CTL_ADD, fd, &event))
      throw std::system_error(errno, std::generic_category());
  }

  void mark_ended(Watched& rank) {
    u64 ended = 0;
    for (u32 peer = 0; peer < rank.block_.size; ++peer)
      if (processes_[rank.processes_[peer]].ended) ended |= bit(peer);
    if (ended) rank.block_.mark_dead(ended);
  }

  void run(std::promise<u32> started) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "clique-watchdog");
    // If this thread ends, the kernel sets FUTEX_OWNER_DIED in the life word of every rank in the
    // list. The list takes the place of the C library's, which this thread never uses.
    syscall(SYS_set_robust_list, &lives_, sizeof lives_);
    started.set_value(syscall(SYS_gettid));

    for (int tick_ms = kIdleTickMs; !stopping_;) {
      epoll_event events[16];
      const int count = std::max(epoll_wait(epoll_.fd, events, std::size(events), tick_ms), 0);
      awake_ns();
      std::lock_guard lock(mutex_);
      for (const epoll_event& event : std::span(events, count)) {
        const u64 id = event.data.u64;
        if (eventfd_t nudges; !id) eventfd_read(event_.fd, &nudges);
        else if (const auto found = processes_.find(id); found != processes_.end()) found->second.ended = true;
      }
      tick_ms = kIdleTickMs;
      for (Watched* rank : ranks_) {
        if (count) mark_ended(*rank);
        if (rank->gates_) rank->gates_->tick(), tick_ms = GateTimer::kTickMs;
      }
    }
    syscall(SYS_set_robust_list, nullptr, sizeof lives_);
  }

  const Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)}, event_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex_;
  std::vector<Watched*> ranks_;  // the list of lives has them in reverse
  std::map<u64, Process> processes_;
  robust_list_head lives_{{&lives_.list}, long(offsetof(RankBlock, life) - offsetof(RankBlock, life_link)), nullptr};
  std::atomic<bool> stopping_ = false;
  u32 thread_id_;
  std::thread thread_;
};

namespace {

void release(Watched& rank) {
  if (!Watchdog::instance->remove(rank)) delete std::exchange(Watchdog::instance, nullptr);
}

}  // namespace

Watched::Watched(Block& block, std::vector<u64> processes, const std::map<u32, int>& pidfds)
    : block_(block), processes_(std::move(processes)) {
  if (!Watchdog::instance) Watchdog::instance = new Watchdog;
  try {
    Watchdog::instance->add(*this, pidfds);
  } catch (...) {
    release(*this);
    throw;
  }
}

Watched::~Watched() { release(*this); }

void Watched::watch_device() { Watchdog::instance->watch_device(*this); }

void Watched::forget_all() {
  if (Watchdog::instance) std::exchange(Watchdog::instance, nullptr)->close_descriptors();
}

}  // namespace clique
