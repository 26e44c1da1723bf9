// The layers that keep the inputs' values and change only how the operator runs.
#include "perturb/layers.h"

namespace freebench::perturb {
namespace {

struct NoChange final : BuiltIn {
  NoChange() : BuiltIn(Expectation::kIdentical) {}
  bool perturb(Rerun& /*rerun*/) const override { return true; }
};

struct ImprovePrecision final : BuiltIn {
  ImprovePrecision() : BuiltIn(Expectation::kWider) {}
  bool perturb(Rerun& rerun) const override {
    rerun.widen_to = at::kFloat;
    return c10::isReducedFloatingType(rerun.precision);
  }
};

struct ToCpu final : BuiltIn {
  ToCpu() : BuiltIn(Expectation::kReference) {}
  bool perturb(Rerun& rerun) const override {
    rerun.widen_to = at::kFloat;
    rerun.on_cpu = true;
    return true;
  }
};

}  // namespace

std::shared_ptr<const Layer> no_change() { return std::make_shared<NoChange>(); }
std::shared_ptr<const Layer> improve_precision() { return std::make_shared<ImprovePrecision>(); }
std::shared_ptr<const Layer> to_cpu() { return std::make_shared<ToCpu>(); }

}  // namespace freebench::perturb
