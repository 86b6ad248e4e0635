// Accesses to words that other processes share, named for their memory order.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>
#include <type_traits>

#include "layout.h"

namespace clique {

// Sees everything written before the store_release of the value that it returns.
template <class T>
T load_acquire(const T& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}

// Publishes everything that this thread has written.
template <class T>
void store_release(T& word, std::type_identity_t<T> value) {
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
}

// Stores `value` if the word is `expected`, and says whether it did. Acquires and releases.
template <class T>
bool replace(T& word, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return __atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
}

// Of two threads that each store, fence and load, at least one sees the other's store.
inline void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Sleeps while the word is `value`, for less than a second. May return early.
inline void futex_wait(u32& word, u32 value, u64 nanoseconds) {
  timespec limit{0, static_cast<long>(nanoseconds)};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

inline void futex_wake_all(u32& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// A sleeper stores 1 in a bell, fences, looks once more at what it waits for, and futex_waits.
inline void wake(u32& bell) {
  fence();
  if (load_acquire(bell) && replace(bell, 1, 0)) futex_wake_all(bell);
}

inline u64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

}  // namespace clique
