// A method that tries to make its call in the extension before it runs its Python function.
// Entering that function would take as long as a whole small call.
#include <nanobind/stl/vector.h>
#include <structmember.h>

#include "repeats.h"

namespace clique {
namespace {

// What a communicator offers its methods, as its attribute `_shortcuts`.
struct Shortcuts {
  nb::object owners;  // of the next two
  Member& member;
  const Repeats& repeats;
  nb::object resume;
};

constexpr size_t kMostParameters = 8;

// A method's parameters after `self`, and their parts in a call.
struct Parameters {
  size_t index_of(const char* name) const {
    size_t index = 0;
    while (index < names.size() && PyUnicode_CompareWithASCIIString(names[index].ptr(), name)) ++index;
    return index;
  }

  // Gives every parameter its value, and None to the place after them. False for a call that
  // Python would refuse, and for a keyword that is not interned.
  bool bind(PyObject* const* given, size_t count, PyObject* keywords, PyObject** values) const {
    if (count > positional) return false;
    const size_t required = names.size() - defaults.size();
    for (size_t index = 0; index < names.size(); ++index)
      values[index] = index < count ? given[index] : index < required ? nullptr : defaults[index - required].ptr();
    values[names.size()] = Py_None;
    for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
      size_t index = count;
      while (index < names.size() && names[index].ptr() != PyTuple_GET_ITEM(keywords, at)) ++index;
      if (index == names.size()) return false;
      values[index] = given[count + at];
    }
    return std::find(values, values + required, nullptr) == values + required;
  }

  bool is_default(PyObject* const* values, size_t index) const {
    return index == names.size() || values[index] == defaults.rbegin()[names.size() - 1 - index].ptr();
  }

  std::vector<nb::object> names, defaults;  // the defaults are those of the last names
  size_t positional;
};

class Method {
 public:
  Method(nb::object function, u8 collective, nb::object describe, Parameters parameters,
         std::vector<size_t> described)
      : function(function), collective_(collective), describe_(describe),
        parameters_(std::move(parameters)), described_(std::move(described)) {
    for (size_t index = 0; index < parameters_.names.size(); ++index)
      if (!std::ranges::count(std::array{x_, out_, op_, root_, peer_, tag_}, index))
        unusual_.push_back(index);
  }

  // NotImplemented if the call has not been made.
  nb::object attempt(const Shortcuts& way, PyObject* const* given, size_t count, PyObject* keywords) const {
    PyObject* values[kMostParameters + 1];
    if (way.member.block.over() || !parameters_.bind(given, count, keywords, values)) return not_made();
    const auto is_default = [&](size_t index) { return parameters_.is_default(values, index); };
    const bool message = collective_ == Collective::SEND || collective_ == Collective::RECV;
    if (std::ranges::all_of(unusual_, is_default)) {
      if (message) return quick_message(way.member, collective_, values[x_], values[peer_], values[tag_]);
      const nb::handle root = root_ < parameters_.names.size() ? values[root_] : zero_.ptr();
      nb::object result = quick_call(way.member, collective_, values[x_], values[out_], values[op_], root);
      if (!result.is(Py_NotImplemented)) return result;
    }
    if (describe_.is_none() || !is_default(async_op_)) return not_made();
    const nb::tuple arguments = new_tuple(described_.size());
    for (size_t at = 0; at < described_.size(); ++at)
      PyTuple_SET_ITEM(arguments.ptr(), at, Py_NewRef(values[described_[at]]));
    return way.repeats.run(describe_, arguments, values[stream_], way.resume);
  }

  const nb::object function;

 private:
  const u8 collective_;
  const nb::object describe_, zero_ = nb::int_(0);
  const Parameters parameters_;
  const std::vector<size_t> described_;  // the parameters that `describe` takes
  const size_t x_ = parameters_.index_of("x"), out_ = parameters_.index_of("out"),
               op_ = parameters_.index_of("op"), root_ = parameters_.index_of("root"),
               peer_ = parameters_.index_of("peer"), tag_ = parameters_.index_of("tag"),
               stream_ = parameters_.index_of("stream"), async_op_ = parameters_.index_of("async_op");
  std::vector<size_t> unusual_;  // the parameters that a quick call does not take
};

// These belong to a class, and are never freed.
struct MethodObject {
  PyObject_HEAD
  vectorcallfunc call;
  const Method* method;
  PyObject* weak_references;
};

PyTypeObject *method_type, *shortcuts_type;
PyObject* shortcuts_name;

const Method& method_of(PyObject* object) { return *reinterpret_cast<MethodObject*>(object)->method; }

PyObject* call_method(PyObject* object, PyObject* const* given, size_t flags, PyObject* keywords) {
  const Method& method = method_of(object);
  const size_t count = PyVectorcall_NARGS(flags);
  try {
    const nb::object way = nb::steal(count ? PyObject_GetAttr(given[0], shortcuts_name) : nullptr);
    if (!way.is_valid()) {
      PyErr_Clear();
    } else if (Py_IS_TYPE(way.ptr(), shortcuts_type)) {
      nb::object result = method.attempt(*nb::inst_ptr<Shortcuts>(way), given + 1, count - 1, keywords);
      if (!result.is(Py_NotImplemented)) return result.release().ptr();
    }
  } catch (const Halted&) {
    return PyObject_CallMethod(given[0], "_raise_failure", nullptr);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return PyObject_Vectorcall(method.function.ptr(), given, flags, keywords);
}

PyObject* bind_to(PyObject* object, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(object, instance) : Py_NewRef(object);
}

// Every attribute is the function's, `__class__` too, so `inspect` and `mock` take it for that.
PyObject* attribute(PyObject* object, PyObject* name) {
  return PyObject_GetAttr(method_of(object).function.ptr(), name);
}

int set_attribute(PyObject* object, PyObject* name, PyObject* value) {
  return PyObject_SetAttr(method_of(object).function.ptr(), name, value);
}

std::vector<nb::object> items(nb::tuple tuple) {
  std::vector<nb::object> all;
  for (nb::handle item : tuple) all.push_back(nb::borrow(item));
  return all;
}

nb::object make_method(nb::object function, u8 collective, nb::object describe,
                       nb::tuple names, nb::tuple defaults, size_t positional,
                       std::vector<size_t> described) {
  if (names.size() > kMostParameters) throw nb::value_error("the method has too many parameters");
  MethodObject* const made = PyObject_New(MethodObject, method_type);
  if (!made) throw nb::python_error();
  Py_INCREF(made);
  made->call = call_method;
  made->weak_references = nullptr;
  made->method = new Method(function, collective, describe, {items(names), items(defaults), positional}, described);
  return nb::steal(reinterpret_cast<PyObject*>(made));
}

PyTypeObject* make_method_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(MethodObject, call), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(MethodObject, weak_references), READONLY, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_members, members},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_to)},
                         {Py_tp_getattro, reinterpret_cast<void*>(attribute)},
                         {Py_tp_setattro, reinterpret_cast<void*>(set_attribute)},
                         {}};
  constexpr unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                             Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                             Py_TPFLAGS_DISALLOW_INSTANTIATION;
  PyType_Spec spec{"clique_kernels._host.Method", sizeof(MethodObject), 0, flags, slots};
  PyObject* const made = PyType_FromSpec(&spec);
  if (!made) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(made);
}

}  // namespace

void bind_shortcuts(nb::module_& module) {
  shortcuts_name = PyUnicode_InternFromString("_shortcuts");
  method_type = make_method_type();
  module.attr("Method") = nb::handle(method_type);
  module.def("make_method", make_method, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg());
  const auto type = nb::class_<Shortcuts>(module, "Shortcuts")
      .def("__init__", [](Shortcuts* self, nb::handle member, nb::handle repeats, nb::object resume) {
        new (self) Shortcuts{nb::make_tuple(member, repeats), nb::cast<Member&>(member),
                             nb::cast<Repeats&>(repeats), resume};
      });
  shortcuts_type = reinterpret_cast<PyTypeObject*>(type.ptr());
}

}  // namespace clique
