// See Note [Twins cross collectives] and Note [Sketches].
#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "binding.h"
#include "common/precision.h"
#include "common/sketch.h"
#include "rules/agreement.h"
#include "session/agreement.h"

namespace freebench::python {
namespace {

namespace py = pybind11;
using namespace py::literals;
using Values = py::array_t<double, py::array::c_style | py::array::forcecast>;

std::span<const double> span_of(const Values& values) {
  return {values.data(), static_cast<std::size_t>(values.size())};
}

/// `tracer` is a freebench._capture.tracing.tracer.Tracer.
class PythonTraceHost final : public intercept::TraceHost {
 public:
  explicit PythonTraceHost(const py::object& tracer) : tracer_(share<py::object>(tracer)) {}

  std::function<Received()> cross(const intercept::Transfer& transfer, std::int64_t step,
                                  const Sent& sent) override {
    const py::gil_scoped_acquire lock;
    py::list values;
    py::list received;
    for (const at::Tensor& each : sent.values) values.append(wrap(each));
    for (const at::Tensor& each : transfer.received) received.append(each.sizes().vec());
    const py::object wait = tracer_->attr("cross")(
        "op"_a = *transfer.op->name, "step"_a = step, "group"_a = transfer.group, "rank"_a = transfer.rank,
        "ranks"_a = transfer.ranks, "other"_a = transfer.other, "tag"_a = transfer.tag,
        "reduction"_a = transfer.reduction, "sent"_a = values, "received"_a = received,
        "sent_rows"_a = transfer.sent_rows, "received_rows"_a = transfer.received_rows,
        "has_twin"_a = sent.has_twin, "is_whole"_a = sent.is_whole);
    return [held = share<py::object>(wait)] {
      const py::gil_scoped_acquire again;
      const auto [flat, is_whole] = (*held)().cast<std::pair<py::object, bool>>();
      return Received{unwrap(flat), is_whole};
    };
  }

  std::optional<double> end_step(const intercept::StepFacts& facts,
                                 const std::filesystem::path& folder) override {
    const py::gil_scoped_acquire lock;
    const py::dict plain("step"_a = facts.step, "precision"_a = facts.precision, "wide"_a = facts.wide,
                         "not_followed"_a = std::vector(facts.not_followed.begin(), facts.not_followed.end()),
                         "targets"_a = std::pair(facts.target_count, facts.targets), "draws"_a = facts.draws,
                         "has_reads"_a = facts.has_reads);
    return tracer_->attr("end_step")(plain, folder).cast<std::optional<double>>();
  }

 private:
  std::shared_ptr<py::object> tracer_;
};

py::object values_of(Session& session, py::handle given, bool is_twin) {
  at::Tensor values = unwrap(given);
  {
    const py::gil_scoped_release unlocked;
    values = Agreements::values_of(session, values, is_twin);
  }
  if (!values.defined()) return py::none();
  const py::capsule owner(new at::Tensor(values), [](void* held) { delete static_cast<at::Tensor*>(held); });
  return Values(values.sizes().vec(), values.const_data_ptr<double>(), owner);
}

py::dict sketch(const Values& values, const std::optional<Values>& keys, std::vector<std::int64_t> whole,
                std::vector<std::int64_t> offsets) {
  const ShardPlace place{
      {values.shape(), values.shape() + values.ndim()}, std::move(whole), std::move(offsets)};
  const Sketch made = sketch_of(span_of(values), keys ? span_of(*keys) : std::span<const double>(), place);
  return py::dict("by_key"_a = made.by_key, "by_rows"_a = made.by_rows, "by_columns"_a = made.by_columns,
                  "squares"_a = made.squares, "not_finite"_a = made.not_finite, "bits"_a = made.bits);
}

const Precision& precision_named(std::string_view name) {
  const auto* const found = std::ranges::find(kPrecisions, name, &Precision::name);
  return found != kPrecisions.end() ? *found : kBFloat16;  // quantised values are as good as that
}

}  // namespace

void bind_tracing(py::module_& module) {
  module.def("trace_with", [](Session& session, const py::object& tracer) {
    Agreements::trace_with(session, std::make_shared<PythonTraceHost>(tracer));
  });
  module.def("values_of", &values_of);
  module.def("sketch", &sketch);
  module.def("fingerprint", [](const Values& values, std::size_t row_length) {
    const Fingerprint made = fingerprint_of(span_of(values), row_length);
    return std::tuple(made.least, made.sum, made.squares);
  });
  module.attr("FINGERPRINT_SIZE") = Fingerprint::kSize;
  module.def("limits_of_agreement", [](std::string_view program, std::string_view wide) {
    const Precision& own = precision_named(program);
    return std::tuple(rules::least_mismatch(own, precision_named(wide), /*shares_constants=*/false),
                      std::sqrt(precision_named(wide).roundoff / own.roundoff),
                      rules::kToleratedRoundings * own.roundoff);
  });
  using Mismatch = std::tuple<std::string, int, std::string, std::int64_t, std::string, std::string>;
  module.def("conclude", [](Session& session, std::string verdict, double distance, double wide_distance,
                            std::vector<std::string> remarks, const std::optional<Mismatch>& mismatch) {
    Agreements::conclude(
        session, {std::move(verdict), distance, wide_distance, std::move(remarks)},
        mismatch ? std::optional(std::make_from_tuple<Agreements::Mismatch>(*mismatch)) : std::nullopt);
  });
}

}  // namespace freebench::python
