// The Python interface of recipes and of what they use. `_host.pyi` describes it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "markers.h"
#include "repeats.h"

namespace clique {
namespace {

using Lengths = const std::vector<size_t>&;
using Written = std::tuple<u32, u64, u32, u32, nb::bytes, std::vector<u32>>;

Pieces pieces(Lengths bytes) {
  return Pieces(kMaxRanks, [&](u32 rank) { return rank < bytes.size() ? bytes[rank] : 0; });
}

Action action(const Written& written) {
  const auto& [kind, address, value, threads, argument, stand_ins] = written;
  const u64* const words = static_cast<const u64*>(argument.data());
  return {kind, address, value, threads, {words, words + argument.size() / 8}, stand_ins};
}

nb::bytes packed(const Signature& call) { return nb::bytes(&call, sizeof call); }

void bind_flights(nb::module_& module) {
  nb::class_<Flights>(module, "Flights")
      .def("__init__",
           [](Flights* self, const Streams& streams, u64 word, u64 on_device) {
             new (self) Flights(streams.api, {reinterpret_cast<const u64*>(word), on_device});
           })
      .def("__len__", [](Flights& self) { return self.queue.size(); })
      .def("follow", &Flights::follow)
      .def("add",
           [](Flights& self, u64 stream, u32 ticket, nb::bytes call, nb::object held) {
             self.add({ticket, unpack<Signature>(call), {held}}, stream);
           })
      .def("sweep",
           [](Flights& self) {
             nb::list finished;
             const u64 all = self.added(), count = self.count_finished(all);
             for (const Flight& flight : self.land(count < all && self.stranded() ? all : count))
               finished.append(nb::make_tuple(flight.ticket, packed(flight.signature), flight.held));
             return finished;
           })
      .def("signature_of",
           [](Flights& self, u32 ticket) -> nb::object {
             const auto found = std::ranges::find(self.queue, ticket, &Flight::ticket);
             if (found == self.queue.end()) return nb::none();
             return packed(found->signature);
           })
      .def("close", &Flights::close)
      .def_prop_ro("added", &Flights::added)
      .def_ro("landed", &Flights::landed);
}

}  // namespace

void bind_recipes(nb::module_& module) {
  bind_flights(module);

  nb::class_<Directory>(module, "Directory")
      .def(nb::init<>())
      .def("add_own", &Directory::add_own)
      .def("add_peers", &Directory::add_peers)
      .def("clear", &Directory::clear);

  nb::class_<Form>(module, "Form")
      .def(
          "__init__",
          [](Form* self, nb::bytes call, Lengths sends, Lengths receives, u64 source_bytes,
             u64 target_bytes, std::optional<i64> overlap) {
            new (self) Form{unpack<Signature>(call),
                            {nullptr, nullptr, pieces(sends), pieces(receives)},
                            {{source_bytes, target_bytes}, overlap}};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<HostRecipe>(module, "HostRecipe")
      .def("__init__",
           [](HostRecipe* self, nb::object member, const Form& form) {
             new (self) HostRecipe{member, nb::cast<Member&>(member), form};
           });

  nb::class_<RecipeBook>(module, "RecipeBook")
      .def("__init__",
           [](RecipeBook* self, nb::handle member, nb::handle flights, nb::handle directory) {
             new (self) RecipeBook{nb::make_tuple(member, flights, directory), nb::cast<Member&>(member),
                                nb::cast<Flights&>(flights), nb::cast<Directory&>(directory)};
           })
      .def_ro("calls", &RecipeBook::calls)
      .def_ro("bytes", &RecipeBook::bytes)
      .def_ro("symmetric_calls", &RecipeBook::symmetric_calls)
      .def_ro("export_hits", &RecipeBook::export_hits);

  nb::class_<GpuRecipe>(module, "GpuRecipe")
      .def("__init__",
           [](GpuRecipe* self, nb::handle book, const Form& form, const std::vector<Written>& written,
              const std::vector<u32>& arrays, Lengths lengths, bool signals) {
             std::vector<Action> actions;
             std::ranges::transform(written, std::back_inserter(actions), action);
             new (self) GpuRecipe(book, form, std::move(actions), arrays, lengths, signals);
           });

  nb::class_<Repeat>(module, "Repeat")
      .def(nb::init<nb::object, int, int, int, nb::object, nb::object>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());

  nb::class_<Repeats>(module, "Repeats")
      .def(nb::init<nb::dict, nb::dict, nb::object>())
      .def("form", &Repeats::form)
      .def("run", &Repeats::run, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace clique
