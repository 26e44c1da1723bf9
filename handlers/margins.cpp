// Handler "margins": how much an input of each call may grow before a result is no longer finite. It finds
// that out by running the call on larger inputs, and leaves margins.json for the front. That has the least
// margin of each line, and every module in which a line has little.
#include <cmath>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "common/own_files.h"
#include "compare/precision.h"
#include "handlers/check.h"
#include "intercept/tensors.h"
#include "rules/thresholds.h"

namespace freebench::handlers {
namespace {

/// Beyond this, nothing is searched.
constexpr double kLargestMargin = 65536;
/// A call that overflows already has a margin below 1, and down to this.
constexpr double kSmallestMargin = 1.0 / 256;
/// How closely a margin is found.
constexpr double kMarginStep = 1.1;

/// Where it is finite, and no mask at the lower end of its dtype's range.
at::Tensor ordinary_in(const at::Tensor& values) {
  const Precision& own = compare::precision_of(values.scalar_type());
  return values.isfinite().logical_and_(values.gt(-own.largest * (1 - (8 * own.roundoff))));
}

double largest_among(const at::Tensor& values, const at::Tensor& chosen) {
  return values.abs().where(chosen, 0).max().item<double>();
}

bool has_floating_values(const at::Tensor& tensor) {
  return tensor.defined() && intercept::is_floating(tensor) && tensor.numel() > 0;
}

/// The runs of one call with one input larger.
class Growth {
 public:
  explicit Growth(const CheckedCall& call) : call_(call) {
    for (const at::Tensor& each : call.results) {
      ordinary_.push_back(has_floating_values(each) ? ordinary_in(each) : at::Tensor());
      if (!ordinary_.back().defined()) continue;
      has_lost_values_ = has_lost_values_ || !each.isfinite().all().item<bool>();
      const double largest = largest_among(each, ordinary_.back());
      const Precision& own = compare::precision_of(each.scalar_type());
      if_linear_ = std::min(if_linear_, own.largest / largest);
      if (own.largest < narrowest_->largest) narrowest_ = &own;
    }
  }

  /// Of the result that has the least range.
  [[nodiscard]] std::string_view dtype() const { return narrowest_->name; }

  /// The least factor that was seen to fail, if it is below `limit`. If the input itself overflows first, the
  /// call that made it answers for that.
  [[nodiscard]] std::optional<double> margin_of(const at::Tensor& input, double limit) const {
    const double largest = largest_among(input, ordinary_in(input));
    double passes = 1;
    double fails =
        std::min(limit, compare::precision_of(input.scalar_type()).largest / largest) / kMarginStep;
    std::vector<at::Tensor> watched = ordinary_;
    if (largest == 0) return std::nullopt;
    if (has_lost_values_ && watch_what_has_overflowed(input, watched)) {
      passes = kSmallestMargin;
      fails = std::min(1.0, limit / kMarginStep);
    }
    if (fails <= passes || !overflows(input, fails, watched)) return std::nullopt;
    const auto narrow = [&](double factor) {
      if (passes < factor && factor < fails) (overflows(input, factor, watched) ? fails : passes) = factor;
    };
    narrow(if_linear_ * std::pow(kMarginStep, 0.4));
    narrow(if_linear_ / std::pow(kMarginStep, 0.4));
    while (fails > passes * kMarginStep) narrow(std::sqrt(passes * fails));
    return fails;
  }

 private:
  /// For each result, where it is finite; undefined if it cannot be compared with the real one.
  [[nodiscard]] std::vector<at::Tensor> finite_with(const at::Tensor& input, double factor) const {
    const at::Tensor larger = input.mul(factor).where(ordinary_in(input), input);
    std::vector<at::Tensor> tensors;
    for (const intercept::Operand& operand : call_.replay->operands()) {
      const at::Tensor& tensor = operand.tensor.is_same(input) ? larger : operand.tensor;
      tensors.push_back(operand.is_written() ? intercept::copy_of(tensor) : tensor);
    }
    std::vector<at::Tensor> results = call_.replay->run(tensors, {.results = call_.results});
    results.resize(ordinary_.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool fits =
          ordinary_[i].defined() && results[i].defined() && results[i].sizes() == ordinary_[i].sizes();
      results[i] = fits ? results[i].isfinite() : at::Tensor();
    }
    return results;
  }

  [[nodiscard]] bool overflows(const at::Tensor& input, double factor,
                               std::span<const at::Tensor> watched) const {
    const std::vector<at::Tensor> finite = finite_with(input, factor);
    for (std::size_t i = 0; i < finite.size(); ++i) {
      if (finite[i].defined() && finite[i].logical_not().logical_and_(watched[i]).any().item<bool>())
        return true;
    }
    return false;
  }

  /// Adds the results that a smaller input would make finite, and returns whether there are any.
  bool watch_what_has_overflowed(const at::Tensor& input, std::vector<at::Tensor>& watched) const {
    const auto is_masked = [](const intercept::Operand& each) {
      return each.is_input() && has_floating_values(each.tensor) &&
             !ordinary_in(each.tensor).all().item<bool>();
    };
    if (std::ranges::any_of(call_.replay->operands(), is_masked)) return false;
    const std::vector<at::Tensor> finite = finite_with(input, kSmallestMargin);
    bool has_any = false;
    for (std::size_t i = 0; i < finite.size(); ++i) {
      if (!finite[i].defined()) continue;
      const at::Tensor mended = call_.results[i].isfinite().logical_not_().logical_and_(finite[i]);
      has_any = has_any || mended.any().item<bool>();
      watched[i] = watched[i].logical_or(mended);
    }
    return has_any;
  }

  const CheckedCall& call_;
  std::vector<at::Tensor> ordinary_;  // for each result
  const Precision* narrowest_ = &kFloat64;
  double if_linear_ = HUGE_VAL;
  bool has_lost_values_ = false;
};

class Margins final : public CallCheck {
 public:
  using CallCheck::CallCheck;

  compare::Lazy<Measurement> handle(CheckedCall& call) override {
    const Place* place = call.label.place != nullptr ? call.label.place : context_.locator.here();
    // The factor could take the operands of these out of their domain, which ends a program on a device.
    const bool is_bounded = std::ranges::any_of(call.replay->operands(), [](const intercept::Operand& each) {
      return each.argument->is_probability;
    });
    const Growth growth(call);
    for (const intercept::Operand& operand : call.replay->operands()) {
      if (is_bounded || !operand.is_input() || !has_floating_values(operand.tensor)) continue;
      if (const std::optional<double> margin = growth.margin_of(operand.tensor, limit_at(*place)))
        enter(call, growth, *place, operand, *margin);
    }
    return Measurement{.dtype = call.precision->name, .roundoff = call.precision->roundoff};
  }

  void end_step() override {
    CallCheck::end_step();
    nlohmann::json all = nlohmann::json::array();
    const std::scoped_lock lock(mutex_);
    for (const auto& [site, entry] : by_site_) all.push_back(entry);
    context_.output.try_writing([&] {
      write_own(context_.output.root() / "margins.json",
                all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    });
  }

 private:
  /// The margin below which a call at this place would add to what is known.
  double limit_at(const Place& place) {
    const std::scoped_lock lock(mutex_);
    const auto line = by_line_.find({place.file, place.line});
    const auto site = by_site_.find({place.file, place.line, place.module});
    if (site != by_site_.end() && site->second["factor"] < rules::kLeastMargin)
      return site->second["factor"].get<double>();
    return line == by_line_.end() ? kLargestMargin
                                  : std::max(line->second, rules::kLeastMargin * kMarginStep);
  }

  void enter(const CheckedCall& call, const Growth& growth, const Place& place,
             const intercept::Operand& operand, double margin) {
    const double largest = largest_among(operand.tensor, ordinary_in(operand.tensor));
    const std::scoped_lock lock(mutex_);
    double& least = by_line_.try_emplace({place.file, place.line}, margin).first->second;
    least = std::min(least, margin);
    nlohmann::json& entry = by_site_[{place.file, place.line, place.module}];
    if (!entry.is_null() && entry["factor"] <= margin) return;
    entry = {{"factor", margin},       {"file", place.file},      {"line", place.line},
             {"module", place.module}, {"api", call.label.api()}, {"dtype", growth.dtype()},
             {"largest", largest}};
  }

  std::mutex mutex_;
  std::map<std::pair<std::string, int>, double> by_line_;
  std::map<std::tuple<std::string, int, std::string>, nlohmann::json> by_site_;
};

const bool kMargins = add_handler(
    "margins", {.traits = {.is_internal = true}, .make = [](Context& context) -> std::unique_ptr<CallCheck> {
                  return std::make_unique<Margins>(context);
                }});

}  // namespace
}  // namespace freebench::handlers
