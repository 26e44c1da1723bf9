// Reads typed values from YAML or JSON, as people write them. Every error is a std::invalid_argument that
// names the file and line, the setting, the value and the way out.
#pragma once

#include <freebench/options.h>
#include <yaml-cpp/yaml.h>

#include <filesystem>
#include <string>
#include <vector>

namespace freebench {

/// One named value.
class Setting {
 public:
  /// `file` is empty for a value from a keyword or a flag.
  Setting(std::string file, std::string name, const YAML::Node& value, int line)
      : file_(std::move(file)), name_(std::move(name)), value_(value), line_(line) {}

  /// A whole file, as a setting with no name.
  static Setting load(const std::filesystem::path& file, const std::string& option = "config");
  static Setting parse(std::string name, std::string_view text);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_null() const { return value_.IsNull(); }
  [[nodiscard]] bool is_map() const { return value_.IsMap(); }
  [[nodiscard]] bool is_blank() const { return is_null() || (value_.IsScalar() && value_.Scalar().empty()); }
  [[nodiscard]] bool has(const std::string& key) const { return value_.IsMap() && value_[key].IsDefined(); }

  /// The entries of a map. With `keys`, any other key is an error.
  [[nodiscard]] std::vector<Setting> entries(const std::vector<std::string>& keys = {}) const;

  /// The items of a list, or of one text with commas.
  [[nodiscard]] std::vector<Setting> items() const;

  void read(std::string& text) const;
  void read(bool& flag) const;
  void read(std::int64_t& number) const;
  void read(double& number) const;
  void read(std::vector<std::string>& texts) const;
  void read(std::vector<double>& numbers) const;
  void read(std::vector<Range>& ranges) const;
  void read(std::vector<Tolerance>& tolerances) const;
  void read(Size& size) const;
  void read(Share& share) const;
  void read(Count& count) const { read(count.value); }

  /// Reads a text that must be one of `choices`, in any case.
  [[nodiscard]] std::string choice(const std::vector<std::string>& choices) const;

  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  [[nodiscard]] std::string scalar(const char* expected) const;

  std::string file_;
  std::string name_;
  YAML::Node value_;
  int line_;
};

/// The most values in a document or in a list, counting each alias as what it stands for.
inline constexpr std::size_t kMostValues = 100'000;

/// As YAML::Load. Throws std::length_error for a document that is nested more than 32 deep, or that its
/// aliases expand beyond kMostValues or 4 MiB of text.
YAML::Node load_bounded(const std::string& text);

}  // namespace freebench
