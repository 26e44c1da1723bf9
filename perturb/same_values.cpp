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

const bool kNoChange = add_layer("no_change", std::make_shared<NoChange>());
const bool kImprovePrecision = add_layer("improve_precision", std::make_shared<ImprovePrecision>());
const bool kToCpu = add_layer("to_cpu", std::make_shared<ToCpu>());

}  // namespace
}  // namespace freebench::perturb
