#include "handlers/agreement/tracer.h"

#include <c10/util/hash.h>

#include <bit>
#include <ranges>

#include "compare/precision.h"
#include "handlers/agreement/batch_invariance.h"
#include "rules/agreement.h"

namespace freebench::handlers {
namespace {

constexpr std::size_t kKeptReads = 64;

const bool kTrace = add_handler("trace", {.traits = {.is_internal = true}});

/// One key for each choice that the twin makes otherwise. `by` is the value that was chosen, if there is one.
std::set<std::uint64_t> flips_of(const ResultPair& choices, const at::Tensor& by) {
  const at::Tensor differs = choices.actual.ne(choices.reference);
  const auto at_flips = [&](const at::Tensor& all, at::ScalarType dtype) {
    return all.masked_select(differs).cpu().to(dtype);
  };
  const at::Tensor real = at_flips(choices.actual, at::kLong);
  const at::Tensor twin = at_flips(choices.reference, at::kLong);
  const at::Tensor value = at_flips(by.defined() && by.sizes() == differs.sizes() ? by : differs, at::kFloat);
  std::set<std::uint64_t> keys;
  for (std::int64_t i = 0; i < real.numel(); ++i)
    keys.insert(c10::get_hash(real.const_data_ptr<std::int64_t>()[i], twin.const_data_ptr<std::int64_t>()[i],
                              value.const_data_ptr<float>()[i]));
  return keys;
}

}  // namespace

at::Tensor Trace::keys_of(std::size_t position, const at::Tensor& values) const {
  if (!is_positional) return values;
  const rules::Kernel& kernel = kernels[position];
  const auto site = static_cast<std::uint32_t>(
      c10::get_hash(*kernel.op->name, kernel.label.place->line, kernel.label.place->module));
  return grad::arbitrary_like(values).add_(site * 0x1p-32).mul_(values);
}

Trace Tracer::trace(const Program& program, Trace wanted) {
  exclusively([&] {
    trace_ = std::move(wanted);
    context_.locator.begin_step(runs_++);
  });
  const std::vector<at::Tensor> results = program();
  Trace made;
  exclusively([&] {
    shadow_.twins.may_wait = true;
    for (const at::Tensor& tensor : results) {
      if (const std::optional<Skip> reason = intercept::skip_reason(tensor);
          reason && reason != Skip::kFloat8)
        throw std::invalid_argument("a result cannot be compared (" +
                                    std::string(kSkipNames.at(static_cast<std::size_t>(*reason))) +
                                    "); return plain tensors of real numbers");
      const perturb::TwinRef twin = shadow_.twins.find(tensor);
      const at::Tensor wide = twin ? twin->view_for(tensor) : wide_value_of(tensor);
      trace_.results.push_back(
          {tensor, twin, tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true),
           wide.cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true)});
    }
    reads_.clear();
    made = std::exchange(trace_, {});
  });
  return made;
}

TwinHandler::Judge Tracer::before(CheckedCall& checked, perturb::TwinRun& run) {
  if (trace_.tape && !shadow_.memory.may_keep(trace_.tape->bytes(), checked.replay->device()))
    trace_.tape.reset();
  if (trace_.tape) trace_.tape->will_run(checked, run);
  return [this, &checked, &run] { return note(checked, run); };
}

Measurement Tracer::note(const CheckedCall& checked, const perturb::TwinRun& run) {
  const Precision& precision = *checked.precision;
  Measurement measured{.dtype = precision.name, .roundoff = precision.roundoff};
  if (trace_.tape) trace_.tape->ran(checked, run);
  trace_.kernels.push_back({checked.label, checked.op, checked.named, checked.precision});
  trace_.shapes.emplace_back(checked.pairs.empty() ? at::IntArrayRef()
                                                   : checked.pairs.front().actual.sizes());
  note_choices(checked, run);
  for (const ResultPair& pair : checked.pairs) {
    trace_.precision = coarser(trace_.precision, coarser(&precision, pair.own));
    trace_.wide = coarser(trace_.wide, pair.wide);
    note_values(checked, run, pair);
    const Distance& distance = pair.measured->distance;
    measured.include(
        measurement_of(distance, distance.relative(), distance.relative(), *pair.own, precision));
  }
  return measured;
}

void Tracer::note_values(const CheckedCall& checked, const perturb::TwinRun& run, const ResultPair& pair) {
  const std::size_t position = trace_.kernels.size() - 1;
  if (trace_.values) trace_.values->add(trace_.keys_of(position, pair.reference), pair.actual, position);
  if (trace_.beside != nullptr && trace_.beside->values && !trace_.other_bits) {
    const compare::ValueTable::Bits bits = trace_.beside->values->compare_bits(pair.reference, pair.actual);
    if (bits.differing > 0 && rules::is_paired(bits.paired, bits.sampled)) {
      const bool is_one_kernel = trace_.beside->kernels[bits.call].op == checked.op && pair.index == 0;
      trace_.other_bits = {
          position, bits,
          is_one_kernel && depends_on_batch(*checked.replay, run, pair, trace_.beside->shapes[bits.call])};
    }
  }
  const NonFinite& counts = pair.measured->distance.non_finite;
  if (counts.shared_nan > 0 && !trace_.first_nan) trace_.first_nan = position;
  if (trace_.non_finite && counts.nan + counts.infinite + counts.shared_nan + counts.shared_infinite > 0)
    (*trace_.non_finite)[{position, pair.index}] = pair.actual.isfinite().logical_not_();
}

void Tracer::note_choices(const CheckedCall& checked, const perturb::TwinRun& run) {
  for (const ResultPair& pair : checked.others) {
    if (pair.sort != ResultPair::Sort::kChoices) continue;
    note_tracking_gap("rounding flips a choice", HUGE_VAL);
    trace_.tracking_gaps.back().flips =
        flips_of(pair, checked.pairs.empty() ? at::Tensor() : checked.pairs.front().reference);
  }
  const auto is_choice = [](const at::Tensor& each) { return each.defined() && !each.is_floating_point(); };
  if (!trace_.tape || std::ranges::none_of(checked.results, is_choice)) return;
  const auto& inputs = run.inputs;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const at::Tensor& tensor = checked.replay->whole(i); inputs[i].twin && tensor.is_floating_point())
      trace_.deciders.push_back({inputs[i].twin, tensor});
  }
}

void Tracer::note_tracking_gap(const char* what, double limit) {
  trace_.tracking_gaps.push_back({trace_.kernels.size(), context_.locator.here(), what, limit});
}

at::Tensor Tracer::wide_value_of(const at::Tensor& result) const {
  for (const Trace::Result& read : reads_ | std::views::reverse) {
    if (result.is_floating_point() && read.real.sizes() == result.sizes() &&
        read.real.equal(result.cpu().to(at::kDouble)))
      return read.wide;
  }
  return result;
}

void Tracer::is_read(const at::Tensor& tensor, perturb::Twin* twin) {
  if (twin == nullptr || twin->real_dtype != tensor.scalar_type()) return;
  if (!twin->values.is_floating_point()) return not_followed(*twin);
  if (reads_.size() == kKeptReads) reads_.pop_front();
  const auto copy_of = [](const at::Tensor& each) {
    return each.cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  };
  reads_.push_back({.real = copy_of(tensor), .wide = copy_of(twin->view_for(tensor))});
  note_tracking_gap(
      "a rounded value is read into Python",
      rules::kToleratedRoundings * compare::distance(tensor, twin->view_for(tensor)).relative());
}

void Tracer::on_gap(perturb::Gap gap) {
  if (gap == perturb::Gap::kLevelsLost) note_tracking_gap("quantised values are packed", rules::kAllNoise);
  if (gap == perturb::Gap::kUnchecked || gap == perturb::Gap::kWrittenUnseen)
    note_tracking_gap("a call cannot be run wide",
                      rules::default_tolerance(*coarser(trace_.precision, &kFloat32)));
}

void Tracer::dropped(std::int64_t twins) {
  if (twins == 0) return;
  context_.report.dropped_twins(twins);
  note_tracking_gap("twins are dropped for lack of memory",
                    rules::default_tolerance(*coarser(trace_.precision, &kFloat32)));
  trace_.tape.reset();
}

}  // namespace freebench::handlers
