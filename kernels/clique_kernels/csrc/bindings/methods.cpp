// `Communicator`'s data methods. Each binds its arguments to their roles and submits them. Its
// Python function is there for its signature, its documentation and its wording of a TypeError.
#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <cmath>

#include "calls/arguments.h"
#include "bindings/engine.h"

namespace clique {
namespace {

constexpr size_t kMostParameters = 10;

class Method {
 public:
  // `names` include `self`, and `defaults` are those of the last of them.
  Method(nb::object function, u8 collective, nb::tuple names, nb::tuple defaults, size_t positional)
      : function(function), traits_(traits_of(collective)), names_(names), defaults_(defaults),
        count_(names.size()), required_(count_ - defaults.size()), positional_(positional) {
    if (count_ > kMostParameters) throw nb::value_error("the method has too many parameters");
    for (size_t index = 1; index < count_; ++index) {
      const std::string_view name = nb::cast<nb::str>(names[index]).c_str();
      roles_[index] = std::ranges::find(kRoleNames, name) - kRoleNames;
      if (roles_[index] == kRoles) throw nb::value_error("a parameter has no role");
    }
  }

  nb::object call(PyObject* const* given, size_t count, PyObject* keywords) const {
    PyObject* values[kMostParameters];
    if (!bind(given, count, keywords, values)) {
      Py_XDECREF(PyObject_Vectorcall(function.ptr(), given, count, keywords));
      throw nb::python_error();
    }
    static PyObject* const engine_name = PyUnicode_InternFromString("_engine");
    const nb::object engine = nb::getattr(values[0], engine_name);
    if (engine.is_none()) return nb::handle(values[0]).attr("_raise_unusable")();
    Arguments arguments;
    arguments.fill(nb::handle(Py_None));
    for (size_t index = 1; index < count_; ++index) arguments[roles_[index]] = values[index];
    const nb::object result = nb::cast<Engine&>(engine).submit(traits_, arguments);
    if (traits_.collective != Collective::GROW) return result;
    return result.is(Py_True) ? nb::handle(values[0]).attr("_take_in_newcomers")() : nb::borrow(values[0]);
  }

  // Lets the communicator keep a refused call's place, or raise a better error.
  void after(nb::handle error, bool was_submitted, PyObject* const* given, size_t count, PyObject* keywords) const {
    nb::dict named;
    for (size_t index = 0; index < std::min(count, positional_); ++index) named[names_[index]] = nb::handle(given[index]);
    for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at)
      named[PyTuple_GET_ITEM(keywords, at)] = nb::handle(given[count + at]);
    const nb::object hook = nb::getattr(named.attr("pop")("self", nb::none()), "_after_error", nb::none());
    if (!hook.is_none()) hook(error, was_submitted, traits_.collective, named);
  }

  const nb::object function;

 private:
  // False for a call that Python would refuse.
  bool bind(PyObject* const* given, size_t count, PyObject* keywords, PyObject** values) const {
    if (count > positional_) return false;
    for (size_t index = 0; index < count_; ++index)
      values[index] = index < count       ? given[index]
                      : index < required_ ? nullptr
                                          : PyTuple_GET_ITEM(defaults_.ptr(), index - required_);
    for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
      const size_t index = index_of(PyTuple_GET_ITEM(keywords, at));
      if (index < count || index == count_) return false;
      values[index] = given[count + at];
    }
    return std::find(values, values + required_, nullptr) == values + required_;
  }

  size_t index_of(PyObject* keyword) const {
    for (size_t index = 0; index < count_; ++index)
      if (PyTuple_GET_ITEM(names_.ptr(), index) == keyword) return index;
    size_t index = 0;
    while (index < count_ && PyUnicode_Compare(PyTuple_GET_ITEM(names_.ptr(), index), keyword)) ++index;
    return index;
  }

  const Traits& traits_;
  const nb::tuple names_, defaults_;
  const size_t count_, required_, positional_;
  size_t roles_[kMostParameters];
};

// These belong to a class, and are never freed.
struct MethodObject {
  PyObject_HEAD
  vectorcallfunc call;
  const Method* method;
  PyObject* weak_references;
};

PyTypeObject* method_type;

const Method& method_of(PyObject* object) { return *reinterpret_cast<MethodObject*>(object)->method; }

template <class Body>
PyObject* or_null(Body body, auto on_error) {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    on_error(current_error());
  }
  return nullptr;
}

PyObject* call_method(PyObject* object, PyObject* const* given, size_t flags, PyObject* keywords) {
  const Method& method = method_of(object);
  const size_t count = PyVectorcall_NARGS(flags);
  const u64 before = submitted.count;
  return or_null([&] { return method.call(given, count, keywords); },
                 [&](const nb::python_error& error) {
                   or_null([&]() -> nb::object {
                             method.after(error.value(), submitted.count != before, given, count, keywords);
                             throw error;
                           },
                           [](nb::python_error last) { last.restore(); });
                 });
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

nb::object make_method(nb::object function, u8 collective, nb::tuple names, nb::tuple defaults, size_t positional) {
  const Method* const method = new Method(function, collective, names, defaults, positional);
  MethodObject* const made = PyObject_New(MethodObject, method_type);
  if (!made) throw nb::python_error();
  Py_INCREF(made);
  made->call = call_method, made->method = method, made->weak_references = nullptr;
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

void bind_calls(nb::module_& module) {
  method_type = make_method_type();
  module.attr("Method") = nb::handle(method_type);
  module.def("make_method", make_method);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<nb::object, u32, u32, nb::object>(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<HostCall>(module, "HostCall").def("__call__", &HostCall::run);
  nb::class_<JobQueue>(module, "JobQueue")
      .def(nb::init<>())
      .def("push", &JobQueue::push, nb::arg().none())
      .def("serve", &JobQueue::serve)
      .def("wait", &JobQueue::wait, nb::arg(), nb::arg() = HUGE_VAL)
      .def_rw("is_eager", &JobQueue::is_eager)
      .def_ro("pushed", &JobQueue::pushed)
      .def_ro("finished", &JobQueue::finished);

  module.def("set_glue", set_glue);
  module.def("register_name", register_name);
  module.def("register_array_type", register_array_type);
  module.def("can_reduce", [](u8 dtype, u8 op) { return find_loop(dtype, op) != nullptr; });
  module.def("read_integer", read_integer, nb::arg(), nb::arg().none());
  module.def("read_rank", read_rank, nb::arg(), nb::arg().none(), nb::arg());
  module.def("read_tag", read_tag, nb::arg().none());
  module.def("read_lengths", read_lengths, nb::arg(), nb::arg().none());
}

}  // namespace clique
