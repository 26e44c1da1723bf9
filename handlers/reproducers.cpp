#include "handlers/reproducers.h"

#include "common/files.h"
#include "common/patterns.h"
#include "common/text.h"

namespace freebench::handlers {
namespace {

constexpr std::size_t kMostFiles = 20;
constexpr std::size_t kMostHeld = 256;

}  // namespace

std::shared_ptr<const CallSnapshot> Reproducers::record(const Label& label, const intercept::Replay& replay,
                                                        std::span<const at::Tensor> cotangents) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(held_, [](const auto& each) { return each.expired(); });
  if (written_.size() >= kMostFiles || held_.size() >= kMostHeld || written_.contains(site_of(label)))
    return nullptr;
  std::int64_t room = bytes_left_;
  for (const auto& each : held_) {
    if (const auto snapshot = each.lock()) room -= snapshot->bytes();
  }
  try {
    std::shared_ptr<const CallSnapshot> snapshot = CallSnapshot::of(replay, cotangents, room);
    held_.push_back(snapshot);
    return snapshot;
  } catch (const std::exception&) {
    return nullptr;  // the finding matters more than its reproducer
  }
}

std::string Reproducers::path_of(const Label& label) const {
  return "reproducers/rank" + std::to_string(output_.rank().value_or(0)) + '-' +
         std::to_string(written_.size()) + '-' + as_file_name(*label.op);
}

std::string Reproducers::name_script(const Label& label) {
  const std::scoped_lock lock(mutex_);
  return bytes_left_ > 0 && written_.size() < kMostFiles && written_.insert(site_of(label)).second
             ? path_of(label) + ".py"
             : "";
}

std::string Reproducers::write_batch(std::int64_t step, std::int64_t bytes,
                                     c10::function_ref<std::string()> content) {
  {
    const std::scoped_lock lock(mutex_);
    if (bytes > bytes_left_ || batches_.size() >= kMostFiles || !batches_.insert(step).second) return {};
    bytes_left_ -= bytes;
  }
  const std::string path = "reproducers/rank" + std::to_string(output_.rank().value_or(0)) + "-step" +
                           std::to_string(step) + "-batch.safetensors";
  return output_.try_writing([&] { write_file(output_.root() / path, content()); }) ? path : "";
}

std::string Reproducers::write(const Label& label, const Verdict& verdict) {
  const std::shared_ptr<const CallSnapshot> snapshot = verdict.record ? verdict.record(label) : nullptr;
  const std::scoped_lock lock(mutex_);
  if (!snapshot || written_.size() >= kMostFiles || !written_.insert(site_of(label)).second) return {};
  bytes_left_ -= snapshot->bytes();

  const bool by_ratio =
      label.layer != kScanLayer &&
      (options_.criterion == "ratio" || options_.handler == "preheat" || !options_.limits.empty());
  std::map<std::string, std::string> settings{
      {"perturb", label.layer == kScanLayer ? "shadow" : std::string(label.layer)},
      {"criterion", by_ratio ? "ratio" : "calibrated"},
      {"twin_dtype", options_.twin_dtype}};
  if (const auto tolerance = tolerance_for(options_.tolerance, *label.op))
    settings["tolerance"] = python_float(*tolerance);
  const std::string path = path_of(label) + ".safetensors";
  const auto write_it = [&] { write_file(output_.root() / path, snapshot->file(label, verdict, settings)); };
  return output_.try_writing(write_it) ? path : "";
}

}  // namespace freebench::handlers
