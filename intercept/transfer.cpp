#include "intercept/transfer.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "intercept/traverse.h"

namespace freebench::intercept {
namespace {

/// By its name: toCustomClass would need symbols that a torch built without torch.distributed lacks.
template <class T>
c10::intrusive_ptr<T> object_of(const c10::IValue& value, std::string_view name) {
  if (!value.isObject()) return nullptr;
  const c10::ivalue::Object& object = value.toObjectRef();
  const std::optional<c10::QualifiedName>& type = object.type()->name();
  if (!type || type->name() != name || object.slots().size() != 1 || !object.getSlot(0).isCapsule())
    return nullptr;
  return c10::static_intrusive_pointer_cast<T>(object.getSlot(0).toCapsule());
}

}  // namespace

Transfer::Transfer(const Call& call) : op(&call.op()) {
  for (std::size_t i = 0; i < call.values().size(); ++i) {
    const c10::IValue& value = call.values()[i];
    const std::string& name = op->arguments[i].name;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (name.starts_with("input") || (name == "tensors" && !op->is(Family::kOnlyReceives)))
        sent.push_back(tensor);
      if (name.starts_with("output") || (name == "tensors" && !op->is(Family::kOnlySends)))
        received.push_back(tensor);
    });
    if (const auto among = object_of<c10d::ProcessGroup>(value, "ProcessGroup")) {
      rank = among->getRank();
      ranks = among->getSize();
      group = reinterpret_cast<std::int64_t>(among.get());
    } else if (const auto combines = object_of<c10d::ReduceOp>(value, "ReduceOp")) {
      reduction = combines->op_;
      averages = op->is(Family::kReductions) && reduction == c10d::ReduceOp::AVG;
      sums = averages || (op->is(Family::kReductions) && reduction == c10d::ReduceOp::SUM);
    }
    if (name == "root_rank" || name == "src" || name == "dst") other = static_cast<int>(value.toInt());
    if (name == "tag") tag = static_cast<int>(value.toInt());
    if (name.ends_with("_split_sizes"))
      (name.starts_with("input") ? sent_rows : received_rows) = value.toIntVector();
  }
}

at::Tensor Transfer::own_share(std::size_t index) const {
  const at::Tensor& result = received.at(index);
  if (!sums) return {};
  if (sent.size() == received.size() * ranks) return sent[(index * ranks) + rank].reshape(result.sizes());
  if (sent.size() != received.size()) return {};
  if (sent[index].numel() == result.numel()) return sent[index].reshape(result.sizes());
  return sent[index].reshape({ranks, -1})[rank].reshape(result.sizes());
}

std::function<bool()> completion_of(const Call& call) {
  for (const c10::IValue& result : call.values()) {
    if (auto work = object_of<c10d::Work>(result, "Work")) return [work] { return work->isCompleted(); };
  }
  return [] { return true; };  // a synchronous call returns none
}

}  // namespace freebench::intercept
