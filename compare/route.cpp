#include "compare/route.h"

#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace freebench::compare {

const std::vector<Route>& available_routes() {
  static const std::vector<Route> routes = [] {
    std::vector<Route> found{Route::kAten, Route::kBaseline};
#ifdef FREEBENCH_X86_KERNELS
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(Route::kAvx2);
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back(Route::kAvx512);
    }
#endif
    return found;
  }();
  return routes;
}

Route default_route() {
  static const Route chosen = [] {
    const char* asked = std::getenv("FREEBENCH_KERNELS");
    if (asked == nullptr || *asked == '\0') return available_routes().back();
    std::string names;
    for (const Route route : available_routes()) {
      if (std::string(asked) == name_of(route)) return route;
      names += std::string(names.empty() ? "" : ", ") + name_of(route);
    }
    throw std::invalid_argument(std::string("FREEBENCH_KERNELS: this CPU has no '") + asked +
                                "'; use one of " + names);
  }();
  return chosen;
}

const char* name_of(Route route) {
  constexpr std::array kNames{"aten", "baseline", "avx2", "avx512"};
  return kNames.at(static_cast<std::size_t>(route));
}

const Kernels* kernels_of(Route route) {
#ifdef FREEBENCH_X86_KERNELS
  if (route == Route::kAvx512) return &avx512_kernels;
  if (route == Route::kAvx2) return &avx2_kernels;
#endif
  return route == Route::kAten ? nullptr : &baseline_kernels;
}

}  // namespace freebench::compare
