// Which call, and where it was made.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace freebench {

struct Frame;

enum class Stage : std::uint8_t { kForward, kBackward };

inline const char* name_of(Stage stage) { return stage == Stage::kForward ? "forward" : "backward"; }

/// A source line within a module. Places are interned: equal places are one object, which lasts for the
/// session.
struct Place {
  std::string file;
  int line = 0;
  std::string module;
  bool is_in_module = false;                  ///< the outermost module has no name
  const std::vector<Frame>* stack = nullptr;  ///< by which it was first reached
};

/// Stands for the layer in what catch_nan finds.
inline constexpr std::string_view kScanLayer = "catch_nan";

/// That of a finding between two traces, which names no call.
inline constexpr std::string_view kTraceLayer = "trace";

struct Label {
  const std::string* op = nullptr;  ///< such as "aten.linear"; interned for the life of the process
  std::int64_t ordinal = 0;         ///< how many calls of it came before in this step and stage
  Stage stage = Stage::kForward;
  std::int64_t step = 0;
  const Place* place = nullptr;  ///< null until somebody needs it

  std::string_view layer;                     ///< lasts for the session
  std::string alias;                          ///< see Host::alias
  const std::vector<Frame>* stack = nullptr;  ///< null if only the place's is known

  /// Such as "aten.linear.3.forward".
  [[nodiscard]] std::string api() const { return *op + '.' + std::to_string(ordinal) + '.' + name_of(stage); }
};

}  // namespace freebench
