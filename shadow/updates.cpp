#include "shadow/updates.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "compare/checksums.h"
#include "compare/tolerance.h"

namespace freebench::shadow {
namespace {

constexpr std::int64_t kSampleSize = 1024;
/// Values that are taken side by side, since the time goes into fetching cache lines.
constexpr std::int64_t kRun = 8;
constexpr std::int64_t kLeastSteps = 2;
/// A total is forgotten after this many steps without its tensor.
constexpr std::int64_t kMemory = 64;

double dot(const Sample& a, const Sample& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

compare::Later<Sample> real_sample(const Twin& twin, compare::Readout* readout) {
  const c10::Storage storage(twin.real.lock());
  const bool fits = storage && storage.nbytes() == twin.values.numel() * c10::elementSize(twin.real_dtype);
  return fits ? sample_of(compare::flat_view(storage, twin.real_dtype), readout) : Sample();
}

Sample error_sample(const Sampled& sampled) {
  Sample error = *sampled.real;
  for (std::size_t i = 0; i < error.size(); ++i) error[i] -= (*sampled.exact)[i];
  return error;
}

template <class T>
Sample runs_of(const T* data, std::int64_t count, std::int64_t stride) {
  Sample sample;
  sample.reserve(kSampleSize);
  for (std::int64_t first = 0; first + kRun <= count; first += stride)
    sample.insert(sample.end(), data + first, data + first + kRun);
  return sample;
}

/// The innermost module that holds both.
std::string common_module(std::string a, const std::string& b) {
  while (!a.empty() && !(b + '.').starts_with(a + '.'))
    a.resize(a.rfind('.') == std::string::npos ? 0 : a.rfind('.'));
  return a;
}

/// Kahan summation keeps what a weight lost in a second tensor, whose error is then the mirror of the
/// weight's.
class Compensations {
 public:
  explicit Compensations(std::span<const Sampled> state) : state_(state) {}

  bool exist_for(const Sampled& sampled) {
    if (errors_.empty()) {
      for (const Sampled& each : state_) errors_.emplace(each.twin->values.numel(), Entry{&each, {}});
    }
    const Sample own = error_sample(sampled);
    const Trace& weight = *sampled.twin->trace;
    const auto [first, last] = errors_.equal_range(sampled.twin->values.numel());
    for (auto entry = first; entry != last; ++entry) {
      auto& [other, error] = entry->second;
      const Trace& trace = *other->twin->trace;
      const bool is_as_large = std::abs(trace.absolute - weight.absolute) < weight.absolute / 4;
      if (other == &sampled || !is_as_large || trace.norm > weight.norm / compare::kJump) continue;
      if (error.empty()) error = error_sample(*other);
      if (error.size() == own.size() && std::abs(dot(own, error)) > 0.75 * dot(own, own)) return true;
    }
    return false;
  }

 private:
  using Entry = std::pair<const Sampled*, Sample>;
  std::span<const Sampled> state_;
  std::multimap<std::int64_t, Entry> errors_;
};

}  // namespace

compare::Later<Sample> sample_of(const at::Tensor& tensor, compare::Readout* readout) {
  const auto as_sample = [](std::span<const double> values) { return Sample(values.begin(), values.end()); };
  const std::int64_t count = tensor.numel();
  const std::int64_t stride = ((count / (kSampleSize / kRun)) + 1) | 1;  // odd: every column
  if (compare::kernels_for(tensor) != nullptr && tensor.is_contiguous()) {
    const auto take = [&]<class T>(const T* data) {
      return count <= kSampleSize ? Sample(data, data + count) : runs_of(data, count, stride);
    };
    if (tensor.scalar_type() == at::kFloat) return take(tensor.const_data_ptr<float>());
    if (tensor.scalar_type() == at::kDouble) return take(tensor.const_data_ptr<double>());
  }
  const at::Tensor flat = tensor.reshape({-1});
  return compare::Readout::fetch<Sample>(readout, count <= kSampleSize ? flat : flat.unfold(0, kRun, stride),
                                         as_sample);
}

std::vector<Sampled> sample_state(Twins& twins, compare::Readout* readout) {
  std::vector<Sampled> state;
  twins.for_each([&](const Twin& twin) {
    if (!c10::isFloatingType(twin.real_dtype) || twin.is_internal) return;
    if (readout != nullptr) {
      state.push_back(
          {.twin = &twin, .real = real_sample(twin, readout), .exact = sample_of(twin.values, readout)});
    } else {
      state.push_back({.twin = &twin,
                       .real = compare::Later<Sample>([&twin] { return *real_sample(twin, nullptr); }),
                       .exact = compare::Later<Sample>([&twin] { return *sample_of(twin.values); })});
    }
  });
  return state;
}

Shortfall::Shortfall(const Sample& real_before, const Sample& real_after, const Sample& twin_before,
                     const Sample& twin_after) {
  if (real_before.size() != real_after.size()) return;
  for (std::size_t i = 0; i < real_after.size(); ++i) {
    const double exact = twin_after[i] - twin_before[i];
    const double missing = exact - (real_after[i] - real_before[i]);
    if (!std::isfinite(missing)) continue;
    lost += missing * exact;
    wanted += exact * exact;
  }
}

std::shared_ptr<const Update> Updates::begin(const at::Tensor& tensor, compare::Readout* readout) const {
  const auto owner = owners_.find(tensor.storage().unsafeGetStorageImpl());
  const at::Tensor flat = intercept::plain_view(
      tensor, {static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1}, 0);
  return std::make_shared<Update>(Update{.source = tensor.storage().getWeakStorageImpl(),
                                         .elements = static_cast<std::size_t>(flat.numel()),
                                         .before = sample_of(flat, readout),
                                         .shape = tensor.sizes().vec(),
                                         .owner = owner == owners_.end() ? nullptr : owner->second});
}

std::optional<Updates::Total> Updates::add_to_total(const Sampled& sampled) {
  const Twin& twin = *sampled.twin;
  const Trace& trace = *twin.trace;
  if (!trace.update || !trace.moved_at || trace.cause || trace.is_noise) return std::nullopt;
  const Update& update = *trace.update;
  // It is the tensor itself, or one that has taken its place.
  const bool in_place = update.source._unsafe_get_target() == twin.real._unsafe_get_target();
  if (!in_place && !update.source.expired()) return std::nullopt;
  if (std::cmp_not_equal(update.elements, twin.values.numel())) return std::nullopt;

  const Sample& before = *update.before;
  const Shortfall now(before, *sampled.real, before, *sampled.exact);
  if (now.wanted == 0) return std::nullopt;
  Total& total = totals_[{update.owner, in_place ? nullptr : trace.moved_at->label.place, update.elements,
                          in_place ? twin.real._unsafe_get_target() : nullptr}];
  total.shortfall.lost += now.lost;
  total.shortfall.wanted += now.wanted;
  total.drift += now.lost / std::sqrt(now.wanted * std::max(dot(before, before), now.wanted));
  total.steps += std::exchange(total.last_step, step_) == step_ ? 0 : 1;
  return total;
}

void Updates::report(const std::vector<Loss>& losses, Tape& tape) {
  const Loss& worst =
      *std::ranges::max_element(losses, {}, [](const Loss& each) { return each.total.shortfall.share(); });
  const Trace& trace = *worst.twin->trace;
  std::optional<std::string> module;
  for (const Loss& loss : losses) {
    if (const Place* owner = loss.twin->trace->update->owner)
      module = common_module(module.value_or(owner->module), owner->module);
  }
  Kernel blamed = *trace.moved_at;
  const Place* line = blamed.label.place;
  blamed.label.place = sites_.try_emplace(line, module ? relocate_(*line, *module) : line).first->second;
  const auto kernel = std::make_shared<const Kernel>(std::move(blamed));

  const double share = worst.total.shortfall.share();
  const Place* owner = trace.update->owner;
  const std::string tensor =
      owner != nullptr && !owner->module.empty() ? "a weight of " + owner->module : "a tensor";
  const std::string others =
      losses.size() > 1 ? ", and " + std::to_string(losses.size() - 1) + " more lose theirs" : "";
  tape.add({.kind = Kind::kAbsorption,
            .origin = kernel,
            .grew = kernel,
            .error = share,
            .shape = trace.update->shape,
            .evidence = "Over " + std::to_string(worst.total.steps) + " steps, " + brief(100 * share) +
                        "% of the update to " + tensor + " was rounded away" + others + '.',
            .reached = {"weight"},
            .effect = share,
            .limit = worst.limit});
}

void Updates::end_step(std::span<const Sampled> state, Tape& tape) {
  Compensations compensations(state);
  std::map<const Place*, std::vector<Loss>>
      by_line;  // one optimizer is one cause, however many weights it moves
  for (const Sampled& sampled : state) {
    const Twin& twin = *sampled.twin;
    const std::optional<Total> total = add_to_total(sampled);
    if (!total || total->steps < kLeastSteps) continue;
    const double limit = tape.chosen_tolerance(*twin.trace->moved_at).value_or(kAbsorbedShare);
    // Rounding at random leaves a share of about 1 / sqrt(values); a drift below the least tolerance shows
    // nowhere.
    const double chance =
        2 / std::sqrt(static_cast<double>(twin.trace->update->before->size() * total->steps));
    if (total->shortfall.share() > std::max(limit, chance) && total->drift > compare::kLeastTolerance &&
        !compensations.exist_for(sampled)) {
      by_line[twin.trace->moved_at->label.place].push_back({.twin = &twin, .total = *total, .limit = limit});
    }
  }
  for (auto& [line, losses] : by_line) {
    std::ranges::sort(losses, {},
                      [](const Loss& each) { return each.twin->last_use; });  // the same in every run
    report(losses, tape);
  }
  owners_.clear();
  std::erase_if(totals_, [&](const auto& entry) { return entry.second.last_step < step_ - kMemory; });
  ++step_;
}

}  // namespace freebench::shadow
