#include "handlers/twin_check/detours.h"

#include "intercept/graph.h"

namespace freebench::handlers {
namespace {

constexpr const char* kThroughNumpy = "values that passed through NumPy or Python";
constexpr const char* kUnseenKernels = "kernels that bypass the dispatcher";

}  // namespace

bool Detours::is_in_model() const {
  return intercept::running_node() || context_.locator.here()->is_in_module;
}

void Detours::is_read(const at::Tensor& tensor) {
  if (tensor.numel() > 1) {
    sizes_read_.insert(tensor.numel());
    has_read_in_model_ = has_read_in_model_ || is_in_model();
  } else if (!intercept::running_node() && is_in_model()) {
    accuracy_.is_lower_bound("numbers that a module read into Python");
  }
}

void Detours::is_given(const at::Tensor& tensor) {
  if (sizes_read_.empty() || !tensor.is_floating_point()) return;
  // Outside the model it may as well be the next batch, after the last one's metrics.
  const bool is_sure = has_read_in_model_ && is_in_model();
  if (!is_sure && !sizes_read_.contains(tensor.numel())) return;
  accuracy_.is_lower_bound(kThroughNumpy);
  context_.report.unseen(is_sure ? kThroughNumpy : unseen::kOutsideModel);
}

void Detours::was_written_unseen() {
  accuracy_.stays_lower_bound(kUnseenKernels);
  context_.report.unseen(is_in_model() ? kUnseenKernels : unseen::kOutsideModel);
}

void Detours::end_step() {
  sizes_read_.clear();
  has_read_in_model_ = false;
}

}  // namespace freebench::handlers
