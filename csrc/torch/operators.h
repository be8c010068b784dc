// Defines operators, calls them through the dispatcher, and binds them to Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

namespace talu::binding {

// In every schema, `alpha_value` applies where `alpha` is None: a number needs no device copy.
// The kernels take any layout, so Inductor need not transpose between them and its convolutions.
inline void define_operator(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
}

template <const char* name, class Signature>
struct Operator;

template <const char* name, class Result, class... Arguments>
struct Operator<name, Result(Arguments...)> {
  static Result call(Arguments... arguments) {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(Arguments...)>();
    return handle.call(arguments...);
  }
};

// Declares a function `name` that dispatches to the operator, with the signature of `kernel`.
#define TALU_OPERATOR(name, kernel)                 \
  constexpr char name##_id[] = "talu_cuda::" #name; \
  constexpr auto name = Operator<name##_id, decltype(kernel)>::call

template <class Argument>
Argument load_argument(py::handle object) {
  py::detail::make_caster<Argument> caster;
  TORCH_CHECK_TYPE(caster.load(object, /*convert=*/true), "got an argument of invalid type ",
                   Py_TYPE(object.ptr())->tp_name);
  return py::detail::cast_op<Argument>(std::move(caster));
}

template <auto function>
struct PythonFunction;

// Positional arguments only. It costs less than pybind11's overload resolution, to call and to
// build.
template <class Result, class... Arguments, Result (*function)(Arguments...)>
struct PythonFunction<function> {
  static PyObject* call(PyObject*, PyObject* const* objects, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == sizeof...(Arguments), "got the wrong number of arguments");
    std::tuple<std::decay_t<Arguments>...> arguments{
        load_argument<std::decay_t<Arguments>>(*objects++)...};
    const auto call_without_gil = [&] {
      const py::gil_scoped_release no_gil;
      return std::apply(function, arguments);
    };
    return py::cast(call_without_gil()).release().ptr();
    END_HANDLE_TH_ERRORS
  }
};

template <auto function>
void bind_function(py::module_& module, const char* name) {
  const auto call = reinterpret_cast<PyCFunction>(&PythonFunction<function>::call);
  static PyMethodDef methods[] = {{name, call, METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods) < 0) throw py::error_already_set();
}

}  // namespace talu::binding
