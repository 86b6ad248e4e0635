// The Python interface of the driver calls that are made often. `_host.pyi` describes it.
#include <nanobind/stl/unique_ptr.h>

#include "gpu/markers.h"
#include "shm/member.h"

namespace clique {
namespace {

struct Scope {
  nb::object streams;
  std::unique_ptr<Selection> selection = nullptr;
};

}  // namespace

void bind_device(nb::module_& module) {
  nb::class_<Scope>(module, "Scope")
      .def("__enter__",
           [](Scope& self) { self.selection = std::make_unique<Selection>(nb::cast<Streams&>(self.streams).api); })
      .def("__exit__", [](Scope& self, nb::args) { self.selection.reset(); });

  nb::class_<Marker>(module, "Marker").def("hold", &Marker::hold).def("done", &Marker::done);

  nb::class_<Streams>(module, "Streams")
      .def("__init__",
           [](Streams* self, nb::bytes entry_points, nb::object error_type) {
             new (self) Streams({unpack<EntryPoints>(entry_points), error_type});
           })
      .def("count_markers_in", &Streams::count_markers_in)
      .def("selected", [](nb::pointer_and_handle<Streams> self) { return Scope{nb::borrow(self.h)}; })
      .def("mark",
           [](nb::pointer_and_handle<Streams> self, u64 stream) {
             auto marker = std::make_unique<Marker>(self.h);
             marker->record(stream);
             return marker;
           })
      .def("done", [](const Streams& self, u64 event) { return without_gil([&] { return self.api.done(event); }); })
      .def("write_word", [](const Streams& self, u64 stream, u64 address, u32 value) {
        without_gil([&] { self.api.write_word(stream, address, value); });
      })
      .def("wait_for_any_bit", [](const Streams& self, u64 stream, u64 address) {
        without_gil([&] { self.api.queue(std::array{self.api.any_bit_of(address)}, stream); });
      })
      .def("launch", [](const Streams& self, u64 function, u32 blocks, u32 threads, nb::bytes argument, u64 stream) {
        void* const bytes = const_cast<void*>(argument.data());
        without_gil([&] { self.api.launch(function, blocks, threads, bytes, stream); });
      });
}

}  // namespace clique
