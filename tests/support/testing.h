// What most tests use. It is precompiled.
#pragma once

#include <ATen/ATen.h>
#include <freebench/freebench.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>

namespace freebench::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr std::array kFloatingDtypes{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

inline at::Tensor values(std::initializer_list<double> list, at::ScalarType dtype = at::kFloat) {
  return at::tensor(at::ArrayRef<double>(list), at::kDouble).to(dtype);
}

/// A seeded test with a folder of its own.
class InFolder : public testing::Test {
 protected:
  InFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "freebench-XXXXXX";
    folder_ = mkdtemp(pattern.data());
    at::manual_seed(1);
  }
  ~InFolder() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  [[nodiscard]] Options options(const std::string& perturb) const {
    return {.perturb = perturb, .out = folder_, .quiet = true};
  }

  [[nodiscard]] std::filesystem::path write(const std::string& name, const std::string& text) const {
    std::ofstream(folder_ / name, std::ios::binary) << text;
    return folder_ / name;
  }

 private:
  std::filesystem::path folder_;
};

template <class Work>
Report watch(const Options& options, const Work& work) {
  Session session(options);
  work();
  return session.finish();
}

/// Matches a function that throws std::invalid_argument with all these texts in its message.
template <class... Texts>
auto refuses_with(const Texts&... texts) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::AllOf(testing::HasSubstr(texts)...));
}

}  // namespace freebench::test
