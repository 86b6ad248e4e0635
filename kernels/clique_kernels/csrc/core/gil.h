#pragma once

#include <nanobind/nanobind.h>

#include "core/steps.h"

namespace clique {

// An interpreter that is exiting ends a daemon thread when it takes the GIL, by unwinding it. That
// would abort the process on reaching a destructor, so the thread sleeps instead.
// It takes a destructor: catching that unwinding inside another handler aborts too.
template <class Work>
void or_sleep_at_exit(Work work) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) pause();
    }
  } sleeper;
  work();
  sleeper.unwinding = false;
}

// Holds on to the GIL until a wait turns out to be long, and takes it back at the end of its scope.
class LazyGilRelease final : public Waiter {
 public:
  ~LazyGilRelease() { acquire(); }

  void before_blocking() override {
    if (!saved_) saved_ = PyEval_SaveThread();
  }

  void check_interrupt() override {
    acquire();
    if (PyErr_CheckSignals()) throw nanobind::python_error();
    before_blocking();
  }

  void acquire() {
    if (saved_) or_sleep_at_exit([&] { PyEval_RestoreThread(saved_); });
    saved_ = nullptr;
  }

 private:
  PyThreadState* saved_ = nullptr;
};

struct WithoutGil {
  WithoutGil() { gil.before_blocking(); }
  LazyGilRelease gil;
};

template <class Work>
auto without_gil(Work work) {
  const WithoutGil released;
  return work();
}

}  // namespace clique
