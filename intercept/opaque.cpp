#include "intercept/opaque.h"

#include <map>
#include <mutex>

#include "intercept/dispatch_frame.h"
#include "intercept/operator_cache.h"
#include "intercept/references.h"
#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

using Sort = OpaqueCall::Sort;

thread_local const Source* source_in_progress = nullptr;

std::vector<c10::IValue> run_code(const Operator& op, std::span<const c10::IValue> arguments,
                                  std::optional<at::ScalarType> wide) {
  const std::vector<at::Tensor> tensors = tensors_in(arguments.first(3));
  if (!op.is(Family::kCompiledResult)) return {code_of(arguments).run(tensors, wide)};
  if (op.writes) tensors[0].copy_(tensors[1]);
  return {op.writes ? std::vector<at::Tensor>() : tensors};
}

Operator make_operator(const std::string& name, Sort sort, std::optional<Skip> skip) {
  using Use = Argument::Use;
  static const c10::FunctionSchema schema("opaque::call", "", {},
                                          {c10::Argument("", c10::ListType::ofTensors())});
  const auto list = [](const char* called, Use use) {
    return Argument{
        .name = called, .use = use, .holds_tensors = true, .is_scratch = use == Use::kHiddenWrite};
  };
  Operator op = named_operator(name);
  op.schema = &schema;
  op.arguments = {list("written", Use::kUpdate),
                  list("read", Use::kRead),
                  list("clobbered", Use::kHiddenWrite),
                  {.name = "code"}};
  op.returns_argument = {false};
  op.skip = skip;
  op.writes = sort == Sort::kKernel || sort == Sort::kRegion || sort == Sort::kUpdated;
  op.draws = sort == Sort::kRegion;
  const auto join = [&](Family family, bool is_member) {
    op.families[static_cast<std::size_t>(family)] = is_member;
  };
  join(Family::kOpaque, true);
  join(Family::kAtomics, true);
  join(Family::kCompiledResult, sort >= Sort::kOutput);
  join(Family::kMakesLoss, sort == Sort::kLoss);
  join(Family::kSavedResult, sort == Sort::kSaved);
  join(Family::kOverwrites, sort == Sort::kUpdated);
  return op;
}

}  // namespace

const Operator& opaque_operator(const std::string& name, OpaqueCall::Sort sort, std::optional<Skip> skip) {
  static auto* const known =
      new std::map<std::tuple<std::string, Sort, std::optional<Skip>>, std::pair<Operator, ReferenceSlot>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = known->try_emplace({name, sort, skip});
  Operator& op = entry->second.first;
  if (!is_new) return op;
  op = make_operator(name, sort, skip);
  op.invoke = [&op](std::vector<c10::IValue>& stack) { stack = run_code(op, stack, std::nullopt); };
  op.reference = &entry->second.second;
  entry->second.second.set([&op](const ReferenceCall& call) {
    return run_code(op, call.arguments, call.arguments.back().toScalarType());
  });
  return op;
}

OpaqueCode& code_of(std::span<const c10::IValue> arguments) {
  return static_cast<OpaqueCode&>(*arguments[3].toCapsule());
}

OpaqueMode opaque_mode() {
  const std::shared_ptr<Listener> listener = DispatchFrame::listener();
  return listener ? listener->opaque_mode() : OpaqueMode::kNothing;
}

bool is_listening() { return DispatchFrame::listener() != nullptr; }

void call_opaque(const OpaqueCall& call) {
  const Operator& op = opaque_operator(call.name, call.sort, call.skip);
  const DispatchFrame frame(op);
  if (!frame.is_wanted()) return void(call.proceed());
  std::vector<c10::IValue> stack{call.written, call.read, call.clobbered,
                                 c10::IValue::make_capsule(call.code)};
  DispatchFrame::deliver(call, stack);
}

void run_unseen(const std::function<void()>& work) {
  const ListenerGuard nobody(nullptr);
  work();
}

void run_ignored(const std::function<void()>& work) {
  struct Deaf final : Listener {
    Interest interest_in(const Operator& /*op*/) override { return Interest::kNone; }
    void on_call(Call& call) override { call.proceed(); }
  } deaf;
  const ListenerGuard guard(c10::impl::tls_is_dispatch_key_excluded(kHookKey) ? nullptr : &deaf);
  work();
}

void forget_values(std::span<const at::Tensor> tensors) {
  if (const std::shared_ptr<Listener> listener = DispatchFrame::listener()) listener->forget_values(tensors);
}

void claim_region() {
  if (const std::shared_ptr<Listener> listener = DispatchFrame::listener())
    listener->made_nodes(opaque_operator("compiled.region", Sort::kRegion));
}

void set_source(const Source* source) { source_in_progress = source; }

const Source* current_source() { return source_in_progress; }

std::shared_ptr<BackwardCheck> check_backward(const BackwardCheck::Function& function) {
  const std::shared_ptr<Listener> listener = DispatchFrame::listener();
  return listener ? listener->check_backward(function) : nullptr;
}

}  // namespace freebench::intercept
