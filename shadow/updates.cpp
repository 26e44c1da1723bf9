#include "shadow/updates.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "compare/checksums.h"
#include "compare/tolerance.h"

namespace freebench::shadow {
namespace {

constexpr std::int64_t kSampleSize = 1024;
constexpr std::int64_t kLeastSteps = 2;
/// A total is forgotten after this many steps without its tensor.
constexpr std::int64_t kMemory = 64;

double dot(const Sample& a, const Sample& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Sample real_sample(const Twin& twin) {
  const c10::Storage storage(twin.real.lock());
  const bool fits = storage && storage.nbytes() == twin.values.numel() * c10::elementSize(twin.real_dtype);
  return fits ? sample_of(compare::flat_view(storage, twin.real_dtype)) : Sample();
}

Sample error_sample(const Twin& twin) {
  Sample error = real_sample(twin);
  const Sample exact = sample_of(twin.values);
  for (std::size_t i = 0; i < error.size(); ++i) error[i] -= exact[i];
  return error;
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
  explicit Compensations(Twins& twins) : twins_(twins) {}

  bool exist_for(const Twin& weight) {
    if (errors_.empty())
      twins_.for_each([&](const Twin& twin) { errors_.emplace(twin.values.numel(), Entry{&twin, {}}); });
    const Sample own = error_sample(weight);
    const auto [first, last] = errors_.equal_range(weight.values.numel());
    for (auto entry = first; entry != last; ++entry) {
      auto& [twin, error] = entry->second;
      const bool is_as_large =
          std::abs(twin->trace.absolute - weight.trace.absolute) < weight.trace.absolute / 4;
      if (twin == &weight || !is_as_large || twin->trace.norm > weight.trace.norm / compare::kJump) continue;
      if (error.empty()) error = error_sample(*twin);
      if (error.size() == own.size() && std::abs(dot(own, error)) > 0.75 * dot(own, own)) return true;
    }
    return false;
  }

 private:
  using Entry = std::pair<const Twin*, Sample>;
  Twins& twins_;
  std::multimap<std::int64_t, Entry> errors_;
};

}  // namespace

Sample sample_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.reshape({-1});
  const std::int64_t stride =
      flat.numel() <= kSampleSize ? 1 : ((flat.numel() / kSampleSize) + 1) | 1;  // odd: every column
  const at::Tensor values = flat.slice(0, 0, std::nullopt, stride).cpu().to(at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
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

std::shared_ptr<const Update> Updates::begin(const at::Tensor& tensor) const {
  const auto owner = owners_.find(tensor.storage().unsafeGetStorageImpl());
  const at::Tensor flat = compare::flat_view(tensor.storage(), tensor.scalar_type());
  return std::make_shared<Update>(Update{.source = tensor.storage().getWeakStorageImpl(),
                                         .elements = static_cast<std::size_t>(flat.numel()),
                                         .before = sample_of(flat),
                                         .shape = tensor.sizes().vec(),
                                         .owner = owner == owners_.end() ? nullptr : owner->second});
}

std::optional<Updates::Total> Updates::add_to_total(const Twin& twin) {
  const Trace& trace = twin.trace;
  if (!trace.update || !trace.moved_at || trace.cause || trace.is_noise) return std::nullopt;
  const Update& update = *trace.update;
  // It is the tensor itself, or one that has taken its place.
  const bool in_place = update.source._unsafe_get_target() == twin.real._unsafe_get_target();
  if (!in_place && !update.source.expired()) return std::nullopt;
  if (std::cmp_not_equal(update.elements, twin.values.numel())) return std::nullopt;

  const Shortfall now(update.before, real_sample(twin), update.before, sample_of(twin.values));
  if (now.wanted == 0) return std::nullopt;
  Total& total = totals_[{update.owner, in_place ? nullptr : trace.moved_at->label.place, update.elements,
                          in_place ? twin.real._unsafe_get_target() : nullptr}];
  total.shortfall.lost += now.lost;
  total.shortfall.wanted += now.wanted;
  total.drift += now.lost / std::sqrt(now.wanted * std::max(dot(update.before, update.before), now.wanted));
  total.steps += std::exchange(total.last_step, step_) == step_ ? 0 : 1;
  return total;
}

void Updates::report(const std::vector<Loss>& losses, Tape& tape) {
  const Loss& worst =
      *std::ranges::max_element(losses, {}, [](const Loss& each) { return each.total.shortfall.share(); });
  const Trace& trace = worst.twin->trace;
  std::optional<std::string> module;
  for (const Loss& loss : losses) {
    if (const Place* owner = loss.twin->trace.update->owner)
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

void Updates::end_step(Twins& twins, Tape& tape) {
  Compensations compensations(twins);
  std::map<const Place*, std::vector<Loss>>
      by_line;  // one optimizer is one cause, however many weights it moves
  twins.for_each([&](const Twin& twin) {
    const std::optional<Total> total = add_to_total(twin);
    if (!total || total->steps < kLeastSteps) return;
    const double limit = tape.chosen_tolerance(*twin.trace.moved_at).value_or(kAbsorbedShare);
    // Rounding at random leaves a share of about 1 / sqrt(values); a drift below the least tolerance shows
    // nowhere.
    const double chance = 2 / std::sqrt(static_cast<double>(twin.trace.update->before.size() * total->steps));
    if (total->shortfall.share() > std::max(limit, chance) && total->drift > compare::kLeastTolerance &&
        !compensations.exist_for(twin)) {
      by_line[twin.trace.moved_at->label.place].push_back({.twin = &twin, .total = *total, .limit = limit});
    }
  });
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
