// See Note [Opaque calls].
#include "intercept/opaque.h"

#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "python/binding/binding.h"
#include "rules/kinds.h"

namespace freebench::python {
namespace {

namespace py = pybind11;
using intercept::BackwardCheck;
using intercept::OpaqueCall;

std::vector<at::Tensor> tensors_of(py::handle objects) {
  std::vector<at::Tensor> tensors;
  for (const py::handle each : objects) tensors.push_back(unwrap(each));
  return tensors;
}

py::list list_of(std::span<const at::Tensor> tensors) {
  py::list objects;
  for (const at::Tensor& each : tensors) objects.append(wrap(each));
  return objects;
}

Skip skip_named(const std::string& name) {
  return static_cast<Skip>(std::ranges::find(kSkipNames, name) - kSkipNames.begin());
}

/// `code` is a freebench._core.opaque.Code.
class PythonCode final : public intercept::OpaqueCode {
 public:
  explicit PythonCode(const py::object& code) : code_(share<py::object>(code)) {}

  std::vector<at::Tensor> run(std::span<const at::Tensor> tensors,
                              std::optional<at::ScalarType> wide) override {
    const py::gil_scoped_acquire lock;
    const py::object made = code_->attr("run")(list_of(tensors), wide ? 8 * c10::elementSize(*wide) : 0);
    if (py::isinstance<py::str>(made)) throw Skipped{skip_named(made.cast<std::string>())};
    return tensors_of(made);
  }

  Explain study(std::span<const at::Tensor> tensors, std::size_t result, double came_in) override {
    const py::gil_scoped_acquire lock;
    const py::object later = code_->attr("study")(list_of(tensors), result, came_in);
    if (later.is_none()) return nullptr;
    return [held = share<py::object>(later)](const ScriptPlace& script) {
      const py::gil_scoped_acquire again;
      const py::object found = (*held)(script.file.empty() ? py::none() : py::cast(script.file), script.room);
      const auto symptom = found.attr("symptom").cast<std::string>();
      const Kind kind = rules::classify({.exceeds_range = symptom == "overflows",
                                         .underflows = symptom == "underflows",
                                         .loses_increments = symptom == "accumulates",
                                         .cancels = symptom == "cancels"});
      return Explanation{
          found.attr("source").cast<std::optional<Source>>(), found.attr("evidence").cast<std::string>(),
          symptom.empty() ? std::nullopt : std::optional(kind), found.attr("has_script").cast<bool>()};
    };
  }

 private:
  std::shared_ptr<py::object> code_;
};

/// Returns OpaqueCall::non_finite.
std::string call_opaque(const std::string& name, OpaqueCall::Sort sort,
                        const std::array<py::object, 3>& tensors, const py::object& code,
                        const py::function& proceed, const std::optional<std::string>& skip,
                        const std::string& lowered) {
  OpaqueCall call{.name = name,
                  .sort = sort,
                  .written = tensors_of(tensors[0]),
                  .read = tensors_of(tensors[1]),
                  .clobbered = tensors_of(tensors[2]),
                  .code = c10::make_intrusive<PythonCode>(code)};
  if (skip) call.skip = skip_named(*skip);
  for (const Precision& each : kPrecisions) call.lowered = each.name == lowered ? &each : call.lowered;
  call.proceed = [&] {
    const py::gil_scoped_acquire lock;
    return tensors_of(proceed());
  };
  const py::gil_scoped_release unlocked;
  intercept::call_opaque(call);
  return call.non_finite;
}

/// What inductor's code for the CPU draws for each element, of "rand" or "randn".
py::object compiled_random(std::uint32_t seed, std::int64_t count, bool is_normal) {
  const at::Tensor values = at::empty({count}, at::kFloat);
  const std::span data(values.data_ptr<float>(), count);
  for (std::int64_t i = 0; i < count; ++i) {
    at::Philox4_32 engine(seed, 0, static_cast<std::uint32_t>(i));
    data[i] = is_normal ? engine.randn(10) : static_cast<float>(engine() & 0x7FFFFFFF) * 4.6566127342e-10F;
  }
  return wrap(values);
}

template <void (*kRun)(const std::function<void()>&)>
py::object result_of(const py::function& work) {
  py::object result;
  kRun([&] { result = work(); });
  return result;
}

template <void (BackwardCheck::*kEvent)(std::span<const at::Tensor>)>
void tell(BackwardCheck& check, py::handle objects) {
  const std::vector<at::Tensor> tensors = tensors_of(objects);
  const py::gil_scoped_release unlocked;
  (check.*kEvent)(tensors);
}

}  // namespace

void bind_opaque(py::module_& module) {
  py::class_<Source>(module, "Source", py::module_local())
      .def(py::init([](const std::vector<std::tuple<py::bytes, int, std::string>>& frames,
                       const std::optional<std::string>& within) {
        Source source{.module = within.value_or(""), .is_in_module = within.has_value()};
        for (const auto& [file, line, function] : frames)
          source.stack.push_back({source.file = file, source.line = line, function});
        return source;
      }))
      .def_readwrite("ordinal", &Source::ordinal)
      .def_readwrite("is_backward", &Source::is_backward);
  py::enum_<OpaqueCall::Sort>(module, "Sort", py::module_local())
      .value("KERNEL", OpaqueCall::Sort::kKernel)
      .value("REGION", OpaqueCall::Sort::kRegion)
      .value("OUTPUT", OpaqueCall::Sort::kOutput)
      .value("LOSS", OpaqueCall::Sort::kLoss)
      .value("SAVED", OpaqueCall::Sort::kSaved)
      .value("UPDATED", OpaqueCall::Sort::kUpdated);
  py::enum_<intercept::OpaqueMode>(module, "Mode", py::module_local())
      .value("NOTHING", intercept::OpaqueMode::kNothing)
      .value("WHOLE", intercept::OpaqueMode::kWhole)
      .value("REHEARSED", intercept::OpaqueMode::kRehearsed)
      .value("SCANNED", intercept::OpaqueMode::kScanned);
  py::class_<BackwardCheck, std::shared_ptr<BackwardCheck>>(module, "BackwardCheck", py::module_local())
      .def("forward_ended", &tell<&BackwardCheck::forward_ended>)
      .def("backward_begins", &tell<&BackwardCheck::backward_begins>)
      .def("backward_ended", &tell<&BackwardCheck::backward_ended>);
  module.def("opaque_mode", &intercept::opaque_mode);
  module.def("is_listening", &intercept::is_listening);
  module.def("call_opaque", &call_opaque);
  module.def("set_source", &intercept::set_source);
  module.def("claim_region", &intercept::claim_region);
  module.def("compiled_random", &compiled_random);
  module.def("forget_values", [](py::handle tensors) { intercept::forget_values(tensors_of(tensors)); });
  module.def("run_unseen", &result_of<intercept::run_unseen>);
  module.def("run_ignored", &result_of<intercept::run_ignored>);
  module.def("check_backward", [](std::string name, Source backward, py::handle inputs,
                                  std::vector<std::string> names, std::vector<bool> needs,
                                  std::vector<bool> has_own_buffer) {
    return intercept::check_backward({std::move(name), std::move(backward), tensors_of(inputs),
                                      std::move(names), std::move(needs), std::move(has_own_buffer)});
  });
}

}  // namespace freebench::python
