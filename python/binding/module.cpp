// freebench._native: converts between Python and the public C++ interface, and does nothing else.
#include <freebench/freebench.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "stack.h"
#include "tensors.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

/// Owns something that holds Python objects, from C++ that may drop it on any thread.
template <class T, class... Arguments>
std::shared_ptr<T> share(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [](T* held) {
            const py::gil_scoped_acquire lock;
            delete held;
          }};
}

/// The engine turns any exception into a counted failure. Ctrl-C must reach the program all the same.
template <class Work>
auto with_python(const Work& work) {
  const py::gil_scoped_acquire lock;
  try {
    return work();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    throw std::runtime_error(error.what());
  }
}

py::str lenient(const std::string& text) {
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

class PythonHost final : public Host {
 public:
  /// `front` is a freebench._front.Front.
  explicit PythonHost(py::object front) : front_(std::move(front)), stack_(front_.attr("landmarks")) {
    for (const auto& [path, module] : front_.attr("models").cast<py::dict>()) {
      stack_.name_modules(module, path.cast<std::string>());
    }
  }

  Location locate() override {
    return with_python([&] { return stack_.locate(); });
  }

  std::optional<int> rank() override {
    const auto rank = with_python([&] { return front_.attr("rank")().cast<std::optional<int>>(); });
    return rank ? rank : Host::rank();
  }

  void warn(const std::string& message) override { say("warn", message); }
  void print(const std::string& text) override { say("print", text); }

 private:
  void say(const char* how, const std::string& text) {
    try {
      with_python([&] { front_.attr(how)(lenient(text)); });
    } catch (const std::runtime_error&) {
      Host::print(text + '\n');
    }
  }

  py::object front_;
  StackReader stack_;
};

Options make_options(const std::optional<std::filesystem::path>& config,
                     const std::vector<std::pair<std::string, std::string>>& settings) {
  Options options = config ? load_options(*config) : Options();
  for (const auto& [name, value] : settings) set_option(options, name, value);
  validate(options);
  return options;
}

void register_function(const std::string& name, const py::function& function) {
  register_layer(name, [held = share<py::function>(function)](const at::Tensor& tensor) {
    return with_python([&] { return unwrap((*held)(wrap(tensor))); });
  });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<Options>(module, "Options", py::module_local()).def(py::init(&make_options));

  py::class_<Session>(module, "Session", py::module_local())
      .def(py::init([](const Options& options, py::object front) {
        return std::make_unique<Session>(options, share<PythonHost>(std::move(front)),
                                         std::source_location());
      }))
      .def("step", &Session::step, Unlocked())
      .def("optimizer_stepped", &Session::optimizer_stepped, Unlocked())
      .def("pause", &Session::pause)
      .def("resume", &Session::resume)
      .def(
          "finish", [](Session& session) { session.finish(); }, Unlocked())
      .def("report", [](const Session& session) { return to_json(session.report()); })
      .def("summary", [](const Session& session) { return lenient(summary(session.report())); });

  module.def("register_layer", &register_function);
  module.def("option_help", [] {
    py::list rows;
    for (const OptionHelp& option : option_help())
      rows.append(py::make_tuple(option.name, option.text, option.is_switch));
    return rows;
  });
}

}  // namespace freebench::python
