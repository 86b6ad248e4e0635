#include "watchdog.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <csignal>
#include <system_error>

namespace clique {
namespace {

constexpr int kTickMs = 10;

// While this exists, the kernel sets FUTEX_OWNER_DIED in the word if the thread ends. It takes
// the place of the C library's robust list, which this thread never uses.
class Life {
 public:
  explicit Life(u32& word) {
    entry_.next = &head_.list;
    head_.list.next = &entry_;
    head_.futex_offset = reinterpret_cast<char*>(&word) - reinterpret_cast<char*>(&entry_);
    store_release(word, syscall(SYS_gettid));
    syscall(SYS_set_robust_list, &head_, sizeof head_);
  }
  ~Life() { syscall(SYS_set_robust_list, nullptr, sizeof head_); }

 private:
  robust_list_head head_{};
  robust_list entry_{};
};

}  // namespace

Watchdog::Watchdog(Block& block, Pidfds pidfds)
    : block_(block), pidfds_(std::move(pidfds)), event_(eventfd(0, EFD_CLOEXEC)) {
  if (event_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  thread_ = std::thread(&Watchdog::run, this);
}

Watchdog::~Watchdog() {
  stopping_ = true;
  nudge();
  thread_.join();
  close(event_);
}

void Watchdog::watch_device() {
  device_ = true;
  nudge();
}

void Watchdog::nudge() { eventfd_write(event_, 1); }

void Watchdog::run() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "clique-watchdog");
  Life life(block_.me.life);

  std::vector<pollfd> polled;
  for (auto [rank, fd] : pidfds_) polled.push_back({fd, POLLIN, 0});
  polled.push_back({event_, POLLIN, 0});
  while (!stopping_) {
    if (poll(polled.data(), polled.size(), device_ ? kTickMs : -1) < 0) continue;
    if (eventfd_t count; polled.back().revents) eventfd_read(event_, &count);
    u64 ended = 0;
    for (size_t i = 0; i < pidfds_.size(); ++i) {
      if (polled[i].revents & POLLIN) ended |= bit(pidfds_[i].first);
      if (polled[i].revents) polled[i].fd = -1;
    }
    if (ended) block_.bury(ended);
    block_.check_lives();
    if (block_.halted()) {
      block_.force_gates();
    } else {
      check_gates();
      check_lane();
    }
  }
}

// A graph's replay runs no host code, so the only signs of a stream that waits are in the
// control block: its rank has arrived, and the count of rounds stands still.
void Watchdog::check_gates() {
  const u64 round = load_acquire(block_.header.rounds), now = now_ns();
  const u32 ticket = load_acquire(block_.me.arrive.passed);
  if (!ticket || round != round_ || !since_ns_) {
    round_ = round;
    since_ns_ = ticket ? now : 0;
    return;
  }
  u64 absent = 0, gone = 0;
  for (u32 rank = 0; rank < block_.size; ++rank) {
    if (load_acquire(block_.ranks[rank].arrive.passed)) continue;
    absent |= bit(rank);
    if (load_acquire(block_.ranks[rank].state) >= State::LEFT) gone |= bit(rank);
  }
  // With everybody there, it is rank 0 that has not queued the work.
  give_up_after(now - since_ns_, ticket, absent ? absent : bit(0), gone);
}

// The stream overwrites the word whenever it moves on, and so wipes out the mark.
void Watchdog::check_lane() {
  const u32 word = load_acquire(block_.me.lane_wait), peer = word % kMaxRanks % block_.size;
  if (!word) return;
  const Lane& lane = block_.me.lanes[peer];
  const bool gone = load_acquire(block_.ranks[peer].state) >= State::LEFT;
  if (!(word & kLaneSeen) || load_acquire((word & kLaneSending ? lane.done : lane.ready).passed)) {
    replace(block_.me.lane_wait, word, word | kLaneSeen);
    lane_since_ns_ = now_ns();
  } else if (load_acquire(block_.me.lane_wait) == word) {
    give_up_after(now_ns() - lane_since_ns_, word & ~kLaneSeen, bit(peer), gone ? bit(peer) : 0);
  }
}

// A rank that has gone gets one tick, in which what it did last comes into view.
void Watchdog::give_up_after(u64 waited_ns, u32 ticket, u64 absent, u64 gone) {
  if (waited_ns < (gone ? kTickMs * 1'000'000ull : load_acquire(block_.me.timeout_ns))) return;
  Signature call{};
  call.call = ticket;
  call.device = Device::CUDA;
  Report report = gone ? blame(Failure::LOST, gone, call) : blame(Failure::TIMEOUT, absent, call);
  report.waited_ns = waited_ns;
  block_.fail(report);
}

}  // namespace clique
