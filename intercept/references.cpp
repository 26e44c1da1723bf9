#include "intercept/references.h"

#include <map>

namespace freebench {
namespace intercept {

ReferenceSlot& ReferenceSlot::of(const std::string& op) {
  // Never destroyed: a reference may hold a Python function, and the interpreter is gone by then.
  static auto* const slots = new std::map<std::string, ReferenceSlot>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return (*slots)[op];
}

std::shared_ptr<const Reference> ReferenceSlot::get() const {
  if (!is_set_) return nullptr;
  const std::scoped_lock lock(mutex_);
  return reference_;
}

void ReferenceSlot::set(Reference reference) {
  auto held = reference ? std::make_shared<const Reference>(std::move(reference)) : nullptr;
  const std::scoped_lock lock(mutex_);
  is_set_ = held != nullptr;
  reference_.swap(held);  // the old one dies after the lock is released
}

bool add_reference(std::initializer_list<const char*> ops, const Reference& reference) {
  for (const char* op : ops) register_reference(op, reference);
  return true;
}

}  // namespace intercept

void register_reference(const std::string& op, Reference reference) {
  const std::size_t separator = op.find("::");
  if (separator == std::string::npos || op.find('.') != std::string::npos)
    throw std::invalid_argument("register_reference: expected a name such as 'mylib::fused_norm', got '" +
                                op + "'");
  intercept::ReferenceSlot::of(std::string(op).replace(separator, 2, ".")).set(std::move(reference));
}

}  // namespace freebench
