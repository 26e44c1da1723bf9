#include "handlers/twin_check/detours.h"

#include "handlers/samples.h"
#include "intercept/graph.h"
#include "intercept/tensors.h"

namespace freebench::handlers {
namespace {

constexpr const char* kThroughNumpy = "values that passed through NumPy or Python";
constexpr std::size_t kMostHashes = 4096;  // for a program that ends no step
constexpr const char* kUnseenKernels = "kernels that bypass the dispatcher";

/// Of its size and its first values. Nothing where those are not at hand, or are all the same.
std::optional<std::size_t> hash_of(const at::Tensor& tensor) {
  constexpr std::size_t kMostBytes = 4096;
  if (!tensor.is_cpu() || intercept::skip_reason(tensor) || !tensor.is_non_overlapping_and_dense() ||
      tensor.numel() < 2)
    return std::nullopt;
  const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()),
                               std::min(tensor.nbytes(), kMostBytes));
  if (bytes.starts_with(bytes.substr(tensor.itemsize()))) return std::nullopt;
  return std::hash<std::string_view>()(bytes) + tensor.nbytes();
}

}  // namespace

bool Detours::is_in_model() const {
  return intercept::running_node() || context_.locator.here()->is_in_module;
}

void Detours::is_read(const at::Tensor& tensor) {
  if (tensor.numel() > 1) {
    sizes_read_.insert(tensor.numel());
    if (const auto hash = hash_of(tensor); hash && values_read_.size() < kMostHashes)
      values_read_.insert(*hash);
    has_read_in_model_ = has_read_in_model_ || is_in_model();
  } else if (!intercept::running_node() && is_in_model()) {
    accuracy_.is_lower_bound("numbers that a module read into Python");
  }
}

void Detours::is_given(const at::Tensor& tensor) {
  if (sizes_read_.empty() || !tensor.is_floating_point()) return;
  if (values_read_.contains(hash_of(tensor).value_or(0))) return;  // it is counted if it is used
  // Outside the model it may as well be the next batch, after the last one's metrics.
  const bool is_sure = has_read_in_model_ && is_in_model();
  if (!is_sure && !sizes_read_.contains(tensor.numel())) return;
  accuracy_.is_lower_bound(kThroughNumpy);
  context_.report.unseen(is_sure ? kThroughNumpy : unseen::kOutsideModel);
}

void Detours::is_taken_as_exact(const at::Tensor& tensor) {
  if (!sizes_read_.contains(tensor.numel()) || values_read_.erase(hash_of(tensor).value_or(0)) == 0) return;
  accuracy_.is_lower_bound(kThroughNumpy);
  context_.report.unseen(kThroughNumpy);
}

void Detours::was_written_unseen() {
  accuracy_.stays_lower_bound(kUnseenKernels);
  context_.report.unseen(is_in_model() ? kUnseenKernels : unseen::kOutsideModel);
}

void Detours::update_begins(std::span<const at::Tensor> weights, perturb::Shadow& shadow) {
  constexpr std::size_t kMostWeights = 16;
  for (const at::Tensor& weight : weights) {
    if (intercept::skip_reason(weight) || !weight.is_contiguous() || before_update_.size() == kMostWeights)
      continue;
    before_update_.emplace_back(intercept::WeakTensor(weight.getIntrusivePtr()),
                                sample_of(weight, context_.queue.readout()));
    shadow.unwritten_weights.push_back(intercept::storage_of(weight));
  }
}

void Detours::end_update(const perturb::Shadow& shadow) {
  std::vector<std::array<compare::Lazy<rules::Sample>, 2>> samples;
  for (const auto& [weak, before] : std::exchange(before_update_, {})) {
    const at::Tensor weight(weak.lock());
    if (weight.defined() && !intercept::skip_reason(weight) &&
        std::ranges::count(shadow.unwritten_weights, intercept::storage_of(weight)) > 0)
      samples.push_back({before, sample_of(weight, context_.queue.readout())});
  }
  static const std::string work = "an optimizer's step";
  context_.queue.then(work, [this, samples = std::move(samples)] {
    const auto is_same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    if (std::ranges::any_of(
            samples, [&](const auto& each) { return !std::ranges::equal(*each[0], *each[1], is_same); }))
      context_.report.unseen(unseen::kUpdates);
  });
}

void Detours::end_step() {
  sizes_read_.clear();
  values_read_.clear();
  has_read_in_model_ = false;
}

}  // namespace freebench::handlers
