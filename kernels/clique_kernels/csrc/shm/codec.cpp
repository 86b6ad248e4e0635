// Picks the codec's loops, and gives them to Python. `_host.pyi` describes each function.
#include "shm/codec.h"

#include <nanobind/stl/string_view.h>

#include "shm/member.h"

namespace clique {

namespace baseline { extern const CodecLoops kCodecLoops; }
namespace avx2 { extern const CodecLoops kCodecLoops; }
namespace avx512 { extern const CodecLoops kCodecLoops; }

const CodecLoops* codec_loops(std::string_view instruction_set) {
  for (const InstructionSet& set : instruction_sets()) {
    const std::string_view name = set.name;
    if (!instruction_set.empty() && name != instruction_set) continue;
#if defined(__x86_64__)
    if (name == "avx512") return &avx512::kCodecLoops;
    if (name == "avx2") return &avx2::kCodecLoops;
#endif
    return &baseline::kCodecLoops;
  }
  return nullptr;
}

namespace {

u8* at(uintptr_t address) { return reinterpret_cast<u8*>(address); }

const CodecLoops& named(std::string_view instruction_set) {
  if (const CodecLoops* loops = codec_loops(instruction_set)) return *loops;
  throw nb::value_error("this CPU has no such instruction set");
}

size_t encode(std::string_view set, uintptr_t values, size_t count, u32 codec, uintptr_t wire) {
  const CodecLoops& loops = named(set);
  LazyGilRelease gil;
  if (2 * count > kLongWorkBytes) gil.before_blocking();
  return loops.encode(at(values), count, codec, at(wire));
}

void decode(std::string_view set, uintptr_t wire, size_t count, u32 codec, uintptr_t floats) {
  const CodecLoops& loops = named(set);
  LazyGilRelease gil;
  if (2 * count > kLongWorkBytes) gil.before_blocking();
  loops.decode(at(wire), count, codec, at(floats));
}

}  // namespace

void bind_codec(nb::module_& module) {
  module.def("encode", encode);
  module.def("decode", decode);
  module.def("measure", [](uintptr_t wire, size_t count, u32 codec) {
    return codec_loops()->measure(at(wire), count, codec);
  });
  nb::class_<Tally>(module, "Tally")
      .def("add", &Tally::add)
      .def_ro("bytes", &Tally::bytes)
      .def_ro("groups", &Tally::groups)
      .def_ro("cast_groups", &Tally::cast_groups);
}

}  // namespace clique
