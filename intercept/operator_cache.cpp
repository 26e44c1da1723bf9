// Works out what an operator reads, writes and draws, from its schema and rules.yaml.

#include "intercept/operator_cache.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <fnmatch.h>
#include <pthread.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "intercept/hook.h"
#include "intercept/references.h"
#include "rules_text.h"

namespace freebench::intercept {
namespace {

struct Entry {
  std::string glob;
  std::vector<std::string> arguments;
};

const Entry* find_entry(const char* rule, const std::string& op) {
  static const auto rules = [] {
    std::map<std::string, std::vector<Entry>, std::less<>> parsed;
    for (const auto& section : YAML::Load(kRulesText)) {
      std::vector<Entry>& entries = parsed[section.first.Scalar()];
      for (const auto& item : section.second) {
        entries.push_back(
            section.second.IsMap()
                ? Entry{.glob = item.first.Scalar(), .arguments = item.second.as<std::vector<std::string>>()}
                : Entry{.glob = item.Scalar()});
      }
    }
    return parsed;
  }();
  const std::vector<Entry>& entries = rules.at(rule);
  const auto found = std::ranges::find_if(entries, [&](const Entry& entry) {
    return fnmatch(entry.glob.c_str(), op.c_str(), FNM_EXTMATCH) == 0;
  });
  return found == entries.end() ? nullptr : &*found;
}

std::vector<std::string> rule_arguments(const char* rule, const std::string& op) {
  const Entry* entry = find_entry(rule, op);
  return entry == nullptr ? std::vector<std::string>{} : entry->arguments;
}

bool contains(const c10::TypePtr& type, c10::TypeKind kind) {
  return type->kind() == kind || std::ranges::any_of(type->containedTypes(), [&](const c10::TypePtr& inner) {
           return contains(inner, kind);
         });
}

bool any_contains(const std::vector<c10::Argument>& arguments, c10::TypeKind kind) {
  return std::ranges::any_of(arguments,
                             [&](const c10::Argument& each) { return contains(each.real_type(), kind); });
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

std::optional<Skip> static_skip(const c10::OperatorHandle& handle, const Operator& op) {
  const c10::FunctionSchema& schema = handle.schema();
  if (op.is(Family::kCollective)) return Skip::kCollective;
  if (op.is(Family::kBookkeeping)) return Skip::kBookkeeping;
  // An object's state cannot be copied.
  if (any_contains(schema.arguments(), c10::TypeKind::ClassType) ||
      any_contains(schema.arguments(), c10::TypeKind::PyObjectType)) {
    return Skip::kSideEffects;
  }
  // A composite that returns an alias (to, reshape, contiguous) does so only sometimes.
  if ((op.may_alias && !op.composite) || handle.hasTag(at::Tag::inplace_view) || op.is(Family::kView)) {
    return Skip::kView;
  }
  if (!op.writes && !any_contains(schema.returns(), c10::TypeKind::TensorType)) return Skip::kBookkeeping;

  const bool reads_tensor = std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
    return !argument.is_out() && contains(argument.type(), c10::TypeKind::TensorType);
  });
  const bool is_factory = !reads_tensor || op.is(Family::kFactory);
  // A sampler's stream depends on its dtype, so two runs of one cannot be compared.
  if (!op.custom && op.draws && (is_factory || op.generator)) {
    return Skip::kRandom;
  }
  return is_factory ? std::optional(Skip::kFactory) : std::nullopt;
}

class OperatorCache final : public c10::OpRegistrationListener {
 public:
  /// Never destroyed: operators still run, and libraries deregister theirs, while the process exits.
  static OperatorCache& instance() {
    static OperatorCache* const cache = [] {
      auto owned = std::make_unique<OperatorCache>();
      OperatorCache* raw = owned.get();
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
      raw->registration_.emplace(c10::Dispatcher::singleton().addRegistrationListener(std::move(owned)));
      return raw;
    }();
    return *cache;
  }

  void onOperatorRegistered(const c10::OperatorHandle& /*handle*/) override {}

  /// A later operator may get the same handle.
  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    const std::scoped_lock lock(mutex_);
    by_handle_.erase(handle);
    recent(handle) = nullptr;
  }

  const Operator& find(const c10::OperatorHandle& handle) {
    const Operator* known = recent(handle).load(std::memory_order_acquire);
    if (known == nullptr || known->identity != &handle.operator_name())
      recent(handle) = known = &look_up(handle);
    return *known;
  }

  void name(Operator& op, std::string text) {
    const std::scoped_lock lock(mutex_);
    const auto interned = ids_.try_emplace(std::move(text), ids_.size()).first;
    op.name = &interned->first;
    op.id = interned->second;
  }

 private:
  std::atomic<const Operator*>& recent(const c10::OperatorHandle& handle) {
    const auto address = reinterpret_cast<std::uintptr_t>(&handle.operator_name());
    return recent_.at((address * 0x9E3779B97F4A7C15U >> 40) % recent_.size());
  }

  const Operator& look_up(const c10::OperatorHandle& handle) {
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = by_handle_.find(handle); found != by_handle_.end()) return *found->second;
    }
    Operator op = study(handle);
    std::string text = handle.schema().name();
    name(op, text.replace(text.find("::"), 2, "."));
    op.reference = &ReferenceSlot::of(*op.name);
    const std::scoped_lock lock(mutex_);
    return *(by_handle_[handle] = &operators_.emplace_back(std::move(op)));
  }

  static Argument::Use use_of(const c10::Argument& argument, bool has_hidden_write, bool has_hidden_read) {
    using Use = Argument::Use;
    if (has_hidden_write) return Use::kHiddenWrite;
    if (!is_written(argument)) return Use::kRead;
    return argument.is_out() && !has_hidden_read ? Use::kOut : Use::kUpdate;
  }

  static Operator study(const c10::OperatorHandle& handle) {
    using Use = Argument::Use;
    const c10::FunctionSchema& schema = handle.schema();
    const auto named_by = [&](const char* rule, const c10::Argument& argument) {
      return std::ranges::count(rule_arguments(rule, schema.name()), argument.name()) > 0;
    };
    Operator op{};
    op.identity = &handle.operator_name();
    op.schema = &schema;
    op.overload = schema.overload_name();
    for (const c10::Argument& argument : schema.arguments()) {
      const Use use =
          use_of(argument, named_by("hidden_writes", argument), named_by("hidden_reads", argument));
      if (named_by("dropout_rate", argument)) op.dropout_rate = op.arguments.size();
      if (contains(argument.type(), c10::TypeKind::GeneratorType)) op.generator = op.arguments.size();
      if (argument.name() == "non_blocking") op.non_blocking = op.arguments.size();
      const bool is_fixed = named_by("fixed", argument);
      if (is_fixed && argument.name() == "found_inf") op.found_inf = op.arguments.size();
      op.writes = op.writes || use != Use::kRead;
      op.arguments.push_back({.name = argument.name(),
                              .use = use,
                              .holds_tensors = contains(argument.type(), c10::TypeKind::TensorType) ||
                                               contains(argument.type(), c10::TypeKind::AnyType),
                              .is_keyword = argument.kwarg_only(),
                              .is_dtype = contains(argument.real_type(), c10::TypeKind::ScalarTypeType),

                              .is_off_when_wide = named_by("off_when_wide", argument),
                              .is_fixed = is_fixed,
                              .is_packed = named_by("packed", argument),
                              .is_default_eps = named_by("default_eps", argument),
                              .is_probability = named_by("probabilities", argument)});
    }
    if (const std::vector<std::string> names = rule_arguments("lookups", schema.name()); !names.empty()) {
      const std::optional<int> table = schema.argumentIndexWithName(names[0]);
      const std::optional<int> indices = schema.argumentIndexWithName(names[1]);
      if (table && indices) op.lookup.emplace(*table, *indices);
    }
    for (const c10::Argument& result : schema.returns()) op.returns_argument.push_back(is_written(result));
    op.may_alias = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
      return result.alias_info() && !is_written(result);
    });
    op.custom = !schema.name().starts_with("aten::");
    op.draws = op.custom || handle.hasTag(at::Tag::nondeterministic_seeded);
    op.composite = handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);

    for (std::size_t family = 0; family < kFamilyNames.size(); ++family)
      op.families[family] = find_entry(kFamilyNames.at(family), schema.name()) != nullptr;
    op.runs_on_cpu = handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
    op.is_pointwise = handle.hasTag(at::Tag::pointwise) || op.is(Family::kAlsoPointwise);
    op.skip = static_skip(handle, op);
    op.invoke = [handle](torch::jit::Stack& stack) { handle.callBoxed(stack); };
    return op;
  }

  std::array<std::atomic<const Operator*>, 4096> recent_{};  // so that a known operator takes no lock
  std::mutex mutex_;
  std::unordered_map<c10::OperatorHandle, const Operator*> by_handle_;
  std::deque<Operator> operators_;
  std::map<std::string, std::size_t> ids_;
  std::optional<c10::RegistrationHandleRAII> registration_;
};

}  // namespace

Operator named_operator(const std::string& name) {
  Operator op{};
  OperatorCache::instance().name(op, name);
  return op;
}

const Operator& describe(const c10::OperatorHandle& handle) { return OperatorCache::instance().find(handle); }

}  // namespace freebench::intercept
