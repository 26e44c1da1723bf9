#include "handlers/record/uninitialised.h"

#include "intercept/tensors.h"
#include "intercept/traverse.h"

namespace freebench::record {

void UninitialisedStorages::add_results(const intercept::Call& call) {
  const std::vector<at::Tensor> results = intercept::tensors_in(call.values());
  const std::scoped_lock lock(mutex_);
  for (const at::Tensor& result : results) {
    if (!intercept::skip_reason(result)) storages_.set(result, {});
  }
}

bool UninitialisedStorages::fills_in_part(const intercept::Call& call) {
  const Operator& op = call.op();
  const std::scoped_lock lock(mutex_);
  bool found = false;
  for (std::size_t i = 0;
       i < op.arguments.size() && !storages_.entries().empty() && op.skip != Skip::kFactory; ++i) {
    intercept::for_each_tensor(call.values()[i], [&](const at::Tensor& tensor) {
      if (storages_.find(intercept::storage_of(tensor)) == nullptr) return;
      const bool is_read = op.arguments[i].use == Argument::Use::kRead;
      if (op.may_alias || (!is_read && !op.overwrites(i))) found = true;
      if ((is_read && !op.may_alias) || (op.overwrites(i) && tensor.nbytes() >= tensor.storage().nbytes()))
        storages_.erase(tensor);
    });
  }
  return found;
}

}  // namespace freebench::record
