// What an operator reads, writes and draws: worked out once from its schema and the rules.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/skip.h"
#include "families.h"

namespace c10 {

struct FunctionSchema;
struct IValue;
}  // namespace c10

namespace freebench {

namespace intercept {
class ReferenceSlot;
}

struct Argument {
  enum class Use : std::uint8_t {
    kRead,
    kUpdate,       ///< read and written: the self of an in-place operator
    kOut,          ///< only written
    kHiddenWrite,  ///< written, although the schema does not say so
  };
  std::string name;
  Use use = Use::kRead;
  bool holds_tensors = false;  ///< or may
  bool is_keyword = false;
  bool is_dtype = false;
  bool is_scratch = false;  ///< a hidden write that is an input first
  // See intercept/rules.yaml.
  bool is_off_when_wide = false;
  bool is_fixed = false;
  bool is_packed = false;
  bool is_default_eps = false;
  bool is_probability = false;
};

struct Operator {
  const std::string* name;  ///< such as "aten.linear"; one object for all overloads
  std::size_t id;           ///< counts up from 0, one per name
  const void* identity;     ///< of its entry in the dispatcher
  const c10::FunctionSchema* schema;
  const intercept::ReferenceSlot* reference;
  std::string overload;
  std::vector<Argument> arguments;
  std::vector<bool> returns_argument;  ///< per result: it is an argument that was written
  std::optional<Skip> skip;            ///< why no call of it is ever run again
  bool writes = false;
  bool may_alias = false;     ///< it returns a view, always or sometimes
  bool draws = false;         ///< it may use a generator
  bool composite = false;     ///< written in other operators, which autograd differentiates
  bool custom = false;        ///< from outside ATen, so its schema is all that is known of it
  bool runs_on_cpu = false;   ///< it has a kernel for one
  bool is_pointwise = false;  ///< each value of a result depends only on those at its own position
  std::optional<std::size_t> dropout_rate;  ///< the argument that holds it

  std::optional<std::size_t> generator;  ///< the argument that may hold one

  std::optional<std::size_t> non_blocking;  ///< likewise
  std::optional<std::size_t> found_inf;     ///< of a fused optimizer; its loss scale is the argument before
  std::optional<std::pair<std::size_t, std::size_t>> lookup;  ///< the arguments of its table and its indices
  std::bitset<kFamilyNames.size()> families;

  [[nodiscard]] bool is(Family family) const { return families[static_cast<std::size_t>(family)]; }

  /// Whether it writes this argument without regard to what that held.
  [[nodiscard]] bool overwrites(std::size_t argument) const {
    const Argument::Use use = arguments[argument].use;
    return use == Argument::Use::kOut ||
           (use == Argument::Use::kUpdate && (is(Family::kOverwrites) || skip == Skip::kRandom));
  }

  /// Runs the operator through the dispatcher: arguments in, results out.
  std::function<void(std::vector<c10::IValue>&)> invoke;
};

}  // namespace freebench
