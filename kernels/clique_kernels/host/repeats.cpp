#include "repeats.h"

namespace clique {
namespace {

bool is_plain(nb::handle value) {
  return value.is_none() || PyUnicode_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr());
}

nb::tuple replaced(const nb::tuple& items, size_t at, nb::handle item) {
  const nb::tuple made = new_tuple(items.size());
  for (size_t index = 0; index < items.size(); ++index)
    PyTuple_SET_ITEM(made.ptr(), index, (index == at ? item : items[index]).inc_ref().ptr());
  return made;
}

}  // namespace

// What an array adds to the form. The address stays 0 unless it is a plain one of a known type.
nb::object Repeats::look(nb::handle array, u64& address) const {
  const nb::handle function = PyDict_GetItem(glances_.ptr(), array.type().ptr());
  if (!function.is_valid()) return {};
  const nb::tuple seen = nb::cast<nb::tuple>(function(array));
  address = nb::cast<u64>(seen[0]);
  return seen[1];
}

nb::object Repeats::glance(nb::handle describe, const nb::tuple& arguments, Addresses addresses) const {
  if (arguments.size() > kMostArguments) return nb::none();
  const nb::tuple form = new_tuple(1 + arguments.size());
  PyTuple_SET_ITEM(form.ptr(), 0, describe.inc_ref().ptr());
  for (size_t index = 0; index < arguments.size(); ++index) {
    nb::object part = arguments[index];
    addresses[index] = 0;
    if (!is_plain(part)) {
      part = look(part, addresses[index]);
      if (!addresses[index]) return nb::none();
    }
    PyTuple_SET_ITEM(form.ptr(), 1 + index, part.release().ptr());
  }
  return form;
}

nb::object Repeats::run(nb::handle describe, nb::tuple arguments, nb::handle stream,
                        nb::handle resume) const {
  Addresses addresses;
  const nb::object form = glance(describe, arguments, addresses);
  const nb::object found = nb::borrow(PyDict_GetItem(table_.ptr(), form.ptr()));
  if (!found.is_valid()) return not_made();
  const Repeat& repeat = nb::cast<const Repeat&>(found);
  const bool on_host = repeat.current_stream.is_none(), allocates = !repeat.allocate.is_none();
  // An allocator vouches for the current stream only.
  if (!stream.is_none() && (on_host || allocates)) return not_made();

  nb::object handle;
  try {
    if (allocates) {
      const nb::object out = repeat.allocate(arguments[0]);
      look(out, addresses[repeat.target]);
      if (!addresses[repeat.target]) return not_made();
      arguments = replaced(arguments, repeat.target, out);
    }
    if (!on_host) handle = stream.is_none() ? repeat.current_stream() : stream_handle_(stream);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return not_made();  // it will be raised again, as a refusal
  }
  const u64 source = repeat.source < 0 ? 0 : addresses[repeat.source];
  const u64 target = repeat.target < 0 ? 0 : addresses[repeat.target];
  u64 queue = 0;
  const bool made =
      on_host ? nb::cast<HostRecipe&>(repeat.recipe).run(source, target)
              : nb::try_cast(handle, queue) &&
                    nb::cast<GpuRecipe&>(repeat.recipe)
                        .run(source, target, queue, nb::make_tuple(describe, arguments, handle), resume);
  if (!made) return not_made();
  return repeat.result < 0 ? nb::none() : nb::object(arguments[repeat.result]);
}

}  // namespace clique
