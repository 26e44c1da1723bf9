// freebench._native: converts between Python and the public C++ interface, and does nothing else.
#include <freebench/freebench.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <chrono>

#include "binding.h"
#include "common/patterns.h"
#include "stack.h"

namespace freebench::python {
namespace {

namespace py = pybind11;

auto with_python(const auto& work) {
  const py::gil_scoped_acquire lock;
  return work();
}

py::str lenient(const std::string& text) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

/// Within tuples, lists and dicts. It runs no Python code.
void visit_tensors(const std::string& name, py::handle value, const Host::InputVisitor& visit,
                   int depth = 0) {
  constexpr int kDeepest = 4;
  if (is_tensor(value)) return visit(name, unwrap(value));
  if (depth == kDeepest) return;
  if (py::isinstance<py::dict>(value)) {
    for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) {
      if (py::isinstance<py::str>(key))
        visit_tensors(name + '.' + key.cast<std::string>(), item, visit, depth + 1);
    }
  } else if (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value)) {
    std::size_t index = 0;
    for (const py::handle item : value)
      visit_tensors(name + '.' + std::to_string(index++), item, visit, depth + 1);
  }
}

class PythonHost final : public Host {
 public:
  /// `host` is a freebench._capture.host.Host.
  explicit PythonHost(py::object host)
      : host_(std::move(host)),
        subclass_mode_(host_.attr("subclass_mode")),
        describe_stack_(host_.attr("describe_stack")),
        progress_(host_.attr("progress")),
        stack_(host_.attr("markers")),
        has_aliases_(py::hasattr(host_, "alias")) {
    for (const auto& [path, module] : host_.attr("models").cast<py::dict>()) {
      stack_.name_modules(module, path.cast<std::string>());
    }
  }

  Location locate() override {
    return with_python([&] {
      if (!progress_.is_none()) count_call();
      return stack_.locate();
    });
  }

  std::optional<int> rank() override {
    return with_python([&] { return host_.attr("rank")().cast<std::optional<int>>(); });
  }

  std::string alias(const std::string& op, std::int64_t step) override {
    return with_python([&] { return host_.attr("alias")(op, step).cast<std::string>(); });
  }
  [[nodiscard]] bool has_aliases() const override { return has_aliases_; }

  void flagged(const FlaggedResult& result) override {
    with_python([&] {
      host_.attr("flagged")(result.call, result.step, result.index, result.error, result.sign_flipped,
                            result.dtype, std::vector(result.shape.begin(), result.shape.end()));
    });
  }

  std::map<std::string, std::int64_t> unseen() override {
    return with_python([&] { return host_.attr("unseen")().cast<std::map<std::string, std::int64_t>>(); });
  }

  void let_others_run(const std::function<void()>& wait) override {
    std::optional<py::gil_scoped_release> unlocked;
    if (PyGILState_Check() != 0) unlocked.emplace();
    wait();
  }

  void within_subclass(const std::function<void()>& proceed) override { under_mode(subclass_mode_, proceed); }

  const CallStack* stack() override {
    return with_python([&] { return stack_.call_stack(describe_stack_); });
  }

  void warn(const std::string& message) override {
    with_python([&] { host_.attr("warn")(lenient(message)); });
  }
  void print(const std::string& text) override {
    with_python([&] { host_.attr("print")(lenient(text)); });
  }
  int local_ranks() override {
    return with_python([&] { return host_.attr("local_ranks")().cast<int>(); });
  }
  bool has_prepared_out() override {
    return with_python([&] { return host_.attr("has_prepared_out").cast<bool>(); });
  }
  void for_each_parameter(const ParameterVisitor& visit) override {
    with_python([&] { stack_.for_each_parameter(visit); });
  }
  void for_each_input(const InputVisitor& visit) override {
    with_python([&] {
      const py::object call = stack_.outermost_call();
      if (call.is_none()) return;
      for (const auto& [name, value] : py::dict(call[py::int_(1)]))
        visit_tensors(py::str(name), value, visit);
      visit_tensors("args", call[py::int_(0)], visit);
    });
  }
  void stop(const std::string& message) override {
    const py::gil_scoped_acquire lock;
    PyErr_SetObject(PyExc_FloatingPointError, lenient(message).ptr());
    throw py::error_already_set();
  }
  void log(std::int64_t step, const std::map<std::string, double>& scalars) override {
    with_python([&] { host_.attr("log")(step, scalars); });
  }
  std::string framework() override {
    return with_python([&] { return host_.attr("framework").cast<std::string>(); });
  }
  bool may_unhook() override {
    return with_python([&] { return host_.attr("may_unhook")().cast<bool>(); });
  }

  std::vector<std::string> limits_in_use(std::string_view file, int line) override {
    return with_python(
        [&] { return host_.attr("limits_in_use")(py::bytes(file), line).cast<std::vector<std::string>>(); });
  }
  SourceLine source_line(std::string_view file, int line) override {
    return with_python([&] {
      return std::make_from_tuple<SourceLine>(
          host_.attr("source_line")(py::bytes(file), line).cast<std::pair<std::string, std::string>>());
    });
  }
  bool for_each_held_tensor(const std::function<void(const at::Tensor&)>& visit) override {
    with_python([&] { visit_held_tensors(visit); });
    return true;
  }

  std::function<bool()> note_state() override {
    const py::gil_scoped_acquire lock;
    return [asked = share<py::object>(host_.attr("note_state")())] {
      return with_python([&] { return (*asked)().cast<bool>(); });
    };
  }

 private:
  void count_call() {
    ++calls_;
    const auto now = std::chrono::steady_clock::now();
    if (now < next_progress_) return;
    next_progress_ = now + std::chrono::milliseconds(200);
    progress_.attr("advance")(std::exchange(calls_, 0));
  }

  py::object host_;
  py::object subclass_mode_;
  py::object describe_stack_;
  py::object progress_;
  StackReader stack_;
  bool has_aliases_;
  std::int64_t calls_ = 0;
  std::chrono::steady_clock::time_point next_progress_;
};

/// A path is any bytes, which neither JSON nor a Python text can be trusted with.
template <class Record>
auto path_of(std::string Record::* member) {
  return [member](const Record& record) {
    return py::module_::import("os").attr("fsdecode")(py::bytes(record.*member));
  };
}
template <class Record>
auto set_path(std::string Record::* member) {
  return [member](Record& record, const py::bytes& path) { record.*member = path; };
}

/// Binds a struct of options, which Python sets by name.
template <class Record>
auto bind_options(py::module_& module, const char* name) {
  return py::class_<Record>(module, name, py::module_local())
      .def(py::init())
      .def("set", [](Record& record, std::string_view key,
                     std::string_view value) { set_option(record, key, value); })
      .def("validate", [](const Record& record) { validate(record); })
      .def_property("tensorboard", path_of(&Record::tensorboard), set_path(&Record::tensorboard))
      .def_property("out", path_of(&Record::out), set_path(&Record::out));
}

auto record(const GradientMonitor& monitor, const py::dict& gradients, std::int64_t step, int rank) {
  GradientMonitor::Gradients named;
  for (const auto& [name, gradient] : gradients)
    named.emplace_back(name.cast<std::string>(), unwrap(gradient));
  const py::gil_scoped_release unlocked;
  std::map<std::string, double> scalars;
  std::vector<std::string> problems = monitor.record(named, step, rank, scalars);
  return std::pair(std::move(problems), std::move(scalars));
}

void register_function(const std::string& name, const py::function& function) {
  register_layer(name, [held = share<py::function>(function)](const at::Tensor& tensor) {
    return with_python([&] { return unwrap((*held)(wrap(tensor))); });
  });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  bind_options<Options>(module, "Options")
      .def_readonly("perturb", &Options::perturb)
      .def("selects_rank", [](const Options& options, int rank) { return selects(options.ranks, rank); })
      .def_property_readonly("leaves_steps_out",
                             [](const Options& options) {
                               return !options.steps.empty() || !options.ranks.empty() ||
                                      options.budget.value > 0;
                             })
      .def_property_readonly("catches_nan",
                             [](const Options& options) { return options.catch_nan || options.stop_on_nan; })
      .def_readonly("trace", &Options::trace)
      .def_readonly("fuzz", &Options::fuzz)
      .def_property_readonly("budget", [](const Options& options) { return options.budget.value; })
      .def_readonly("eager", &Options::eager)
      .def_readwrite("handler", &Options::handler)
      .def_readonly("level", &Options::level)
      .def_readonly("stage", &Options::stage)
      .def_property_readonly("last_step",
                             [](const Options& options) {
                               std::optional<std::int64_t> last;
                               for (const Range& each : options.steps)
                                 last = std::max(last.value_or(0), each.last);
                               return last;
                             })
      .def("selects_step",
           [](const Options& options, std::int64_t step) { return selects(options.steps, step); })
      .def_property("plan", path_of(&Options::plan), set_path(&Options::plan))
      .def_property("limits", path_of(&Options::limits), set_path(&Options::limits))
      .def_readonly("quiet", &Options::quiet);
  bind_rescue(module);
  bind_references(module);
  bind_opaque(module);
  bind_lowering(module);
  bind_agreement(module);
  bind_tracing(module);
  bind_mutations(module);
  module.def("measuring_on", [](py::handle tensor) { return measuring_on(unwrap(tensor).device()); });
  bind_interrupts(module);
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const std::invalid_argument& refusal) {
      PyErr_SetObject(PyExc_ValueError, lenient(refusal.what()).ptr());
    } catch (const std::system_error& failure) {
      PyErr_SetObject(PyExc_OSError, lenient(failure.what()).ptr());
    }
  });
  module.def("is_empty_config", &is_empty_config);
  module.def("prepare_out", &prepare_out);
  module.def("update_reports", &update_reports, Unlocked());
  bind_files(module);
  bind_scope(module);
  bind_options<MonitorOptions>(module, "MonitorOptions");
  module.def("load_options", &load_options);
  module.def("is_msprobe_config", &is_msprobe_config);
  module.def("load_msprobe_config", &load_msprobe_config);
  module.def("call_watched", &call_watched);
  bind_comparison(module);
  bind_verification(module);
  module.def("load_msprobe_lists", &load_msprobe_lists);
  module.def("remove_dropout", &remove_dropout);

  py::class_<GradientMonitor>(module, "GradientMonitor", py::module_local())
      .def(py::init<MonitorOptions>())
      .def("record", &record);
  module.def("compare_gradients", [](const std::filesystem::path& first, const std::filesystem::path& second,
                                     const std::filesystem::path& out) {
    py::dict ranks;
    for (const auto& [rank, each] : compare_gradients(first, second, out)) {
      ranks[py::int_(rank)] =
          py::make_tuple(each.steps, each.parameters, each.overall, each.first_suspect_step);
    }
    return ranks;
  });

  py::class_<Session>(module, "Session", py::module_local())
      .def(py::init([](const Options& options, py::object host) {
        return std::make_unique<Session>(options, share<PythonHost>(std::move(host)), std::source_location());
      }))
      .def("step", &Session::step, Unlocked())
      .def("optimizer_stepped", &Session::optimizer_stepped, Unlocked())
      .def("update_begins",
           [](Session& session, py::handle weights) {
             std::vector<at::Tensor> tensors;
             for (const py::handle each : weights) tensors.push_back(unwrap(each));
             const py::gil_scoped_release unlocked;
             session.update_begins(tensors);
           })
      .def("set_step", &Session::set_step)
      .def("wide_value",
           [](const Session& session, py::handle tensor) { return wrap(session.wide_value(unwrap(tensor))); })
      .def("begin_module", &begin_module)
      .def("end_module", &end_module)
      .def("save", &save)
      .def("is_checking", &Session::is_checking)
      .def("out", &Session::out)
      .def("pause", &Session::pause)
      .def("resume", &Session::resume)
      .def(
          "finish",
          [](Session& session) {
            session.finish();
            throw_interrupt();
          },
          Unlocked())
      .def("report", [](const Session& session) { return to_json(session.report()); })
      .def("summary", [](const Session& session) { return lenient(summary(session.report())); });

  module.def("read_report", [](const std::filesystem::path& path) {
    const Report report = read_report(path);
    return std::pair(to_json(report), lenient(summary(report)));
  });
  module.def("write_tables",
             [](const std::filesystem::path& folder) { write_tables(read_report(folder), folder); });
  module.def("register_layer", &register_function);
  module.def("option_help", [] {
    py::list rows;
    for (const OptionHelp& option : option_help())
      rows.append(py::make_tuple(option.name, option.text, option.is_switch));
    return rows;
  });
}

}  // namespace freebench::python
