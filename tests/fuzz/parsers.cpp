// For libFuzzer: any input is either read, or refused with std::invalid_argument. The first byte chooses the
// parser.
#include <freebench/msprobe.h>
#include <freebench/plan.h>
#include <freebench/report.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <functional>

#include "common/npy.h"

namespace {

namespace fs = std::filesystem;

fs::path file_with(const char* name, std::string_view text) {
  static const fs::path folder = [] {
    const fs::path made = fs::temp_directory_path() / ("freebench-fuzz-" + std::to_string(getpid()));
    fs::create_directories(made);
    return made;
  }();
  std::ofstream(folder / name, std::ios::binary) << text;
  return folder / name;
}

void print(const freebench::Report& report) {
  std::ignore = freebench::summary(report) + freebench::to_json(report);
}

void set_one_option(std::string_view text) {
  freebench::Options options;
  const std::size_t equals = text.find('=');
  freebench::set_option(options, text.substr(0, equals), text.substr(equals + 1));
  freebench::validate(options);
}

void read_journal(std::string_view text) {
  file_with("journal.jsonl", text);
  print(freebench::read_report(file_with("report.json", freebench::to_json({}))));
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using Text = std::string_view;
  static const std::array<std::function<void(Text)>, 7> parsers{
      [](Text text) { freebench::validate(freebench::load_options(file_with("options.yaml", text))); },
      set_one_option,
      [](Text text) { freebench::load_msprobe_config(file_with("config.json", text)); },
      [](Text text) { freebench::load_plan(file_with("plan.yaml", text)); },
      [](Text text) { print(freebench::read_report(file_with("other.json", text))); },
      read_journal,
      [](Text text) { freebench::read_directions(file_with("directions.npy", text)); },
  };
  if (size == 0 || data[0] < '0' || data[0] >= '0' + std::ssize(parsers)) return -1;
  try {
    parsers.at(data[0] - '0')({data + 1, size - 1});
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a refusal
  }
  return 0;
}
