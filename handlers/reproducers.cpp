#include "handlers/reproducers.h"

#include "common/files.h"
#include "common/patterns.h"
#include "common/text.h"
#include "report/run_files.h"

namespace freebench::handlers {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostFiles = 20;
constexpr std::size_t kMostHeld = 256;

}  // namespace

std::shared_ptr<const CallSnapshot> Reproducers::record(const Label& label, const intercept::Replay& replay,
                                                        std::span<const at::Tensor> cotangents) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(held_, [](const auto& each) { return each.expired(); });
  if (!replay.is_plain() || written_.size() >= kMostFiles || held_.size() >= kMostHeld ||
      written_.contains(site_of(label)))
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

std::string Reproducers::stem_of(const std::string& name) const {
  const std::string stem = "reproducers/rank" + std::to_string(output_.rank().value_or(0)) + '-' + name;
  const auto is_taken = [&](const std::string& each) {
    return fs::exists(output_.root() / (each + ".py")) ||
           fs::exists(output_.root() / (each + ".safetensors"));
  };
  std::string free = stem;
  for (int number = 1; is_taken(free); ++number) free = stem + '.' + std::to_string(number);
  return free;
}

std::string Reproducers::stem_of(const Label& label) const {
  return stem_of(std::to_string(written_.size()) + '-' + as_file_name(*label.op));
}

void Reproducers::count_bytes() {
  bytes_left_ = options_.reproducer_size.bytes;
  const fs::path root = output_.root();
  const bool is_of_child = std::ranges::count(entries_of(root.parent_path(), "process+([0-9])"), root) > 0;
  const fs::path top = is_of_child ? root.parent_path() : root;
  std::vector<fs::path> folders = entries_of(top, "process+([0-9])");
  folders.push_back(top);
  for (const fs::path& folder : folders) {
    for (const fs::path& file : entries_of(folder / "reproducers", reproducers_of("+([0-9])")))
      bytes_left_ -= static_cast<std::int64_t>(fs::file_size(file));
  }
}

std::string Reproducers::store(const std::string& stem, const std::string& content) {
  const FileLock turn(output_.root(), kLockTimeout);
  count_bytes();
  if (std::ssize(content) > bytes_left_) return {};
  write_file(output_.root() / (stem + ".safetensors"), content);
  bytes_left_ -= std::ssize(content);
  return stem + ".safetensors";
}

std::string Reproducers::write_script(const Label& label, c10::function_ref<bool(const ScriptPlace&)> write) {
  std::string stem;
  std::int64_t room = 0;
  output_.try_writing([&] {
    const std::scoped_lock lock(mutex_);
    count_bytes();
    room = bytes_left_;
    if (room > 0 && written_.size() < kMostFiles && written_.insert(site_of(label)).second)
      stem = stem_of(label);
  });
  if (!write({stem.empty() ? "" : output_.root() / (stem + ".py"), room}) || stem.empty()) return {};
  bool fits = false;
  output_.try_writing([&] {  // another rank may have written one meanwhile
    const std::scoped_lock lock(mutex_);
    const FileLock turn(output_.root(), kLockTimeout);
    count_bytes();
    fits = bytes_left_ >= 0;
    if (fits) return;
    for (const char* suffix : {".py", ".safetensors"}) fs::remove(output_.root() / (stem + suffix));
    count_bytes();
  });
  return fits ? stem + ".py" : "";
}

std::string Reproducers::write_batch(std::int64_t step, std::int64_t bytes,
                                     c10::function_ref<std::string()> content) {
  {
    const std::scoped_lock lock(mutex_);
    if (bytes > bytes_left_ || batches_.size() >= kMostFiles || !batches_.insert(step).second) return {};
  }
  const std::string made = content();
  const std::scoped_lock lock(mutex_);
  std::string path;
  output_.try_writing([&] { path = store(stem_of("step" + std::to_string(step) + "-batch"), made); });
  return path;
}

std::string Reproducers::write(const Label& label, const Verdict& verdict) {
  const std::shared_ptr<const CallSnapshot> snapshot = verdict.record ? verdict.record(label) : nullptr;
  const std::scoped_lock lock(mutex_);
  if (!snapshot || written_.size() >= kMostFiles || !written_.insert(site_of(label)).second) return {};

  const bool by_ratio =
      label.layer != kScanLayer &&
      (options_.criterion == "ratio" || options_.handler == "preheat" || !options_.limits.empty());
  std::map<std::string, std::string> settings{
      {"perturb", label.layer == kScanLayer ? "shadow" : std::string(label.layer)},
      {"criterion", by_ratio ? "ratio" : "calibrated"},
      {"twin_dtype", options_.twin_dtype}};
  if (const auto tolerance = tolerance_for(options_.tolerance, *label.op))
    settings["tolerance"] = python_float(*tolerance);
  std::string path;
  output_.try_writing([&] { path = store(stem_of(label), snapshot->file(label, verdict, settings)); });
  return path;
}

}  // namespace freebench::handlers
