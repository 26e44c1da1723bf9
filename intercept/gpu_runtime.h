// Questions for the GPU libraries that torch has loaded. freebench links against none of them.
#pragma once

#include <dlfcn.h>

namespace freebench::intercept {

/// Null unless the library, or one that it needs, is loaded and has the function.
template <class Function>
Function* loaded_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(handle != nullptr ? dlsym(handle, name) : nullptr);
}

}  // namespace freebench::intercept
