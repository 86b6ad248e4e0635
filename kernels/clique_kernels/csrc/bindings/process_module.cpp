// What the extension keeps for the whole process. `_host.pyi` describes it.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <shared_mutex>
#include <system_error>

#include "core/clock.h"
#include "shm/member.h"
#include "core/torn.h"

namespace clique {
namespace {

nb::bytes mark_of(const Torn& torn) { return nb::bytes(torn.mark.data(), sizeof torn.mark); }

// Python's handlers cannot set the status, and ending the process in one would skip the others.
void fail_at_exit() {
  on_exit(
      [](int status, void*) {
        if (status) return;
        std::fflush(nullptr);
        _exit(1);
      },
      nullptr);
}

// A std::thread would free its own state, for which malloc makes an arena. Under CUDA, that many
// arenas at once take 20 ms.
void try_threads(size_t count) {
  std::shared_mutex gate;
  const auto pass = [](void* gate) -> void* {
    const std::shared_lock passing(*static_cast<std::shared_mutex*>(gate));
    return nullptr;
  };
  std::vector<pthread_t> threads(count);
  size_t started = 0;
  int error = 0;
  {
    const std::lock_guard shut(gate);
    while (started < count && !(error = pthread_create(&threads[started], nullptr, pass, &gate))) ++started;
  }
  while (started) pthread_join(threads[--started], nullptr);
  if (error) throw std::system_error(error, std::generic_category());
}

}  // namespace

void bind_process(nb::module_& module) {
  module.def("awake_seconds", [] { return awake_ns() / 1e9; });
  module.def("submissions", [] { return submitted.count; });
  module.def("count_submission", [] { ++submitted.count; });
  module.def("last_number", [] { return submitted.last_number; });
  module.def("fail_at_exit", fail_at_exit);
  module.def("try_threads", try_threads);
  module.def("forget_watchdog", Watched::forget_all);
  module.def("any_torn", TornArrays::any);
  module.def("add_torn", [](u64 start, u64 end) { return mark_of(TornArrays::add(start, end)); });
  module.def("forget_torn", TornArrays::forget);
  module.def("find_torn", [](u64 start, u64 end) {
    nb::list found;
    for (const Torn& torn : TornArrays::find(start, end))
      found.append(nb::make_tuple(torn.start, torn.end, torn.origin, mark_of(torn)));
    return found;
  });
}

}  // namespace clique
