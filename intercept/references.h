// The registry of references.
#pragma once

#include <freebench/reference.h>

#include <atomic>
#include <memory>
#include <mutex>

namespace freebench::intercept {

/// The reference of one operator, if it has one. Safe to use from several threads.
class ReferenceSlot {
 public:
  /// For a name such as "aten.linear". The result lasts for the life of the process.
  static ReferenceSlot& of(const std::string& op);

  [[nodiscard]] bool is_set() const { return is_set_; }
  [[nodiscard]] std::shared_ptr<const Reference> get() const;
  void set(Reference reference);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Reference> reference_;
  std::atomic<bool> is_set_ = false;
};

/// For the built-in ones: `const bool kName = add_reference({"aten::name"}, function);`
bool add_reference(std::initializer_list<const char*> ops, const Reference& reference);

}  // namespace freebench::intercept
