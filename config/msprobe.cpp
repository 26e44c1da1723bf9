#include <freebench/msprobe.h>

#include <algorithm>
#include <regex>

#include "common/patterns.h"
#include "config/registered.h"
#include "config/settings.h"

namespace freebench {
namespace {

using Names = std::vector<std::string>;

/// msprobe selects a call's backward by its forward name, so the stage in a name says nothing.
std::string without_stage(const std::string& name) {
  static const std::regex stage(R"(\.(for|back)ward$)");
  return std::regex_replace(name, stage, ".");
}

void read_calls(const Setting& setting, Options& options) {
  Names names;
  setting.read(names);
  if (!names.empty() && !options.ops.empty())
    setting.refuse("`scope` and `list` do not go together; empty one");
  for (std::string& name : names) {
    // In free_benchmark, MindSpore's functions are listed by their paths.
    for (const auto& [path, prefix] : {std::pair{"mindspore.ops.", "Functional."},
                                       {"mindspore.Tensor.", "Tensor."},
                                       {"mindspore.mint.nn.functional.", "MintFunctional."},
                                       {"mindspore.mint.", "Mint."}}) {
      if (name.starts_with(path)) name.replace(0, std::string_view(path).size(), prefix) += '.';
    }
    const std::string glob = literal_glob(without_stage(name));
    const bool whole = setting.name() == "scope";
    options.ops.push_back((whole ? "" : "*") + glob + (whole && !glob.ends_with('.') ? "" : "*"));
  }
}

Names one_operator_layers() {
  Names names = registered::layer_names();
  std::erase_if(names, [](const std::string& name) { return registered::layer(name).carries_errors; });
  return names;
}

Options read_free_benchmark(const Setting& section) {
  Options options{.perturb = "improve_precision", .stage = "forward", .criterion = "ratio"};
  std::optional<Setting> device;
  bool preheats = false;
  for (const Setting& each :
       section.entries({"scope", "list", "fuzz_device", "pert_mode", "handler_type", "fuzz_level",
                        "fuzz_stage", "if_preheat", "preheat_step", "max_sample"})) {
    const std::string& key = each.name();
    if (each.is_blank()) continue;
    if (key == "scope" || key == "list") read_calls(each, options);
    if (key == "fuzz_device") device.emplace(each);
    if (key == "pert_mode") options.perturb = each.choice(one_operator_layers());
    if (key == "handler_type") options.handler = each.choice({"check", "fix"});
    if (key == "fuzz_level") std::ignore = each.choice({"L1"});
    if (key == "fuzz_stage") options.stage = each.choice({"forward", "backward"});
    if (key == "if_preheat") each.read(preheats);
    if (key == "preheat_step") each.read(options.preheat_steps);
    if (key == "max_sample") each.read(options.preheat_samples);
  }
  if (device && (device->choice({"npu", "cpu"}) == "cpu") != (options.perturb == "to_cpu")) {
    device->refuse(
        "'cpu' goes with pert_mode 'to_cpu' and only with it, as every other mode runs on the tensor's "
        "own device ('npu'); pert_mode is '" +
        options.perturb + "'");
  }
  if (preheats && options.handler == "fix") {
    section.refuse(
        "handler_type 'fix' does not go with if_preheat: fix substitutes every result, so there is no "
        "limit to learn; set if_preheat to false");
  }
  if (preheats) options.handler = "preheat";
  try {
    validate(options);
  } catch (const std::invalid_argument& error) {
    section.refuse(error.what());
  }
  return options;
}

/// Of two choices, the one that `modes` names if it names only one.
std::string one_of(const Names& modes, const char* first, const char* second) {
  const bool has_first = std::ranges::count(modes, first) > 0;
  if (has_first == (std::ranges::count(modes, second) > 0) || std::ranges::count(modes, "all") > 0)
    return "both";
  return has_first ? first : second;
}

std::string read_level(const Setting& level, const Names& choices) {
  std::string text;
  level.read(text);
  if (text == "L2" || text == "l2")
    level.refuse(
        "'L2' dumps kernels from within Ascend's runtime, which freebench does not reach; use L1. "
        "`freebench compare` reads the kernel dumps that msprobe has written");
  return level.choice(choices);
}

Options read_dump(const Setting& section, const Setting& level) {
  Options options{.handler = "record", .record = section.name() == "tensor" ? "tensors" : "statistics"};
  if (!level.is_blank()) options.level = read_level(level, {"L0", "L1", "mix", "debug"});
  const Names keys{"scope",       "list",        "data_mode",     "summary_mode",
                   "file_format", "tensor_list", "online_run_ut", "nfs_path",
                   "host",        "port",        "tls_path",      "online_run_ut_recompute"};
  for (const Setting& each : section.entries(keys)) {
    const std::string& key = each.name();
    if (each.is_blank()) continue;
    if (key == "list") read_calls(each, options);
    if (key == "scope") each.read(options.between);
    if (key == "scope" && options.between.size() > 2)
      each.refuse("expected the names of the first and the last call, and no others");
    if (key == "summary_mode" && each.choice({"statistics", "md5"}) == "md5" &&
        options.record == "statistics")
      options.record = "checksums";
    if (key == "tensor_list") each.read(options.tensor_list);
    bool sends = false;
    if (key == "online_run_ut") each.read(sends);
    if (sends) each.refuse("freebench sends nothing to another host; set it to false");
    if (key != "data_mode") continue;
    Names modes;
    for (const Setting& item : each.items())
      modes.push_back(item.choice({"all", "forward", "backward", "input", "output"}));
    options.stage = one_of(modes, "forward", "backward");
    options.sides = one_of(modes, "input", "output");
  }
  if (options.between.size() == 1) options.between.push_back(options.between.front());
  return options;
}

/// It is of modules, so L1 stands for mix.
Options read_structure(const Setting& section, const Setting& level) {
  Options options = read_dump(section, level);
  options.record = "shapes";
  if (options.level != "L0") options.level = "mix";
  return options;
}

Options read_overflow_check(const Setting& section, const Setting& level) {
  Options options{.handler = "record", .record = "tensors", .overflow_nums = {1}};
  if (!level.is_blank()) options.level = read_level(level, {"L0", "L1", "mix"});
  for (const Setting& each : section.entries({"overflow_nums", "check_mode"})) {
    if (each.is_blank()) continue;
    if (each.name() == "check_mode") {
      std::ignore = each.choice({"all", "aicore", "atomic"});  // these tell Ascend's kernels apart
      continue;
    }
    each.read(options.overflow_nums);
    if (const std::int64_t most = options.overflow_nums.value; most < 1 && most != -1)
      each.refuse("expected a number above 0, or -1 for all, got " + std::to_string(most));
  }
  return options;
}

MonitorOptions read_grad_probe(const Setting& section) {
  MonitorOptions options;
  for (const Setting& each : section.entries({"grad_level", "param_list", "bounds"})) {
    if (each.is_blank()) continue;
    if (each.name() == "grad_level") options.level = each.choice({"L0", "L1", "L2"});
    if (each.name() == "param_list") each.read(options.parameters);
    if (each.name() == "bounds") each.read(options.bounds);
  }
  return options;
}

}  // namespace

bool is_msprobe_config(const std::filesystem::path& file) {
  const Setting config = Setting::load(file);
  return std::ranges::any_of(Names{"task", "dump_path", "free_benchmark", "grad_probe"},
                             [&](const std::string& key) { return config.has(key); });
}

std::array<std::vector<std::string>, 2> load_msprobe_lists(const std::filesystem::path& file) {
  std::array<Names, 2> lists;
  for (const Setting& section : Setting::load(file).entries()) {
    if (section.name() != "run_ut" && section.name() != "acc_check") continue;
    for (const Setting& each : section.entries({"white_list", "black_list", "error_data_path"})) {
      if (!each.is_blank() && each.name().ends_with("_list"))
        each.read(lists.at(each.name() == "black_list" ? 1 : 0));
    }
  }
  return lists;
}

std::variant<Options, MonitorOptions> load_msprobe_config(const std::optional<std::filesystem::path>& file,
                                                          const std::optional<std::string>& task) {
  const Names tasks{"free_benchmark", "grad_probe", "statistics", "tensor",    "overflow_check",
                    "run_ut",         "acc_check",  "structure",  "nan_check", "diff_check"};
  Names keys{"task",      "dump_path",         "rank",           "step",
             "level",     "enable_dataloader", "async_dump",     "precision",
             "seed",      "is_deterministic",  "exception_dump", "extra_info",
             "risk_level"};
  keys.insert(keys.end(), tasks.begin(), tasks.end());
  const std::vector<Setting> entries = file ? Setting::load(*file).entries(keys) : std::vector<Setting>{};
  const auto entry = [&](const std::string& key) {
    const auto found = std::ranges::find(entries, key, &Setting::name);
    return found != entries.end() ? *found : Setting("", key, YAML::Node(YAML::NodeType::Null), 0);
  };

  const std::string way_out =
      "use free_benchmark, grad_probe, statistics, tensor, structure or overflow_check";
  const Setting named = task ? Setting("", "task", YAML::Node(*task), 0) : entry("task");
  if (named.is_blank()) named.refuse("none is named; " + way_out);
  const std::string chosen = named.choice(tasks);
  const bool dumps = chosen == "statistics" || chosen == "tensor";
  if (chosen == "nan_check")
    named.refuse("'nan_check' reads a register of Ascend's; use overflow_check, or catch_nan");
  if (chosen == "diff_check")
    named.refuse(
        "freebench does not run 'diff_check'; dump both runs with summary_mode md5, and use `freebench "
        "compare`");
  const auto with_common = [&](auto options) {
    options.out = "dump_path";
    if (!entry("dump_path").is_blank()) entry("dump_path").read(options.out);
    entry("step").read(options.steps);
    entry("rank").read(options.ranks);
    return options;
  };
  if (dumps) return with_common(read_dump(entry(chosen), entry("level")));
  if (chosen == "structure") return with_common(read_structure(entry(chosen), entry("level")));
  // What `freebench verify` needs. It reads the section's lists itself.
  if (chosen == "run_ut" || chosen == "acc_check") return with_common(Options{.handler = "record"});
  if (chosen == "overflow_check") return with_common(read_overflow_check(entry(chosen), entry("level")));
  if (chosen == "grad_probe") return with_common(read_grad_probe(entry(chosen)));
  return with_common(read_free_benchmark(entry(chosen)));
}

}  // namespace freebench
