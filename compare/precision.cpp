#include "compare/precision.h"

#include <array>
#include <boost/hana/pair.hpp>
#include <boost/hana/tuple.hpp>
#include <boost/hana/type.hpp>
#include <boost/hana/unpack.hpp>
#include <limits>
#include <stdexcept>
#include <string>

namespace freebench::compare {
namespace {

namespace hana = boost::hana;

template <class T>
constexpr auto row(Element element, std::string_view name, double noise, double ratio_limit,
                   double tolerance) {
  return hana::make_pair(hana::type_c<T>, Precision{.dtype = c10::CppTypeToScalarType<T>::value,
                                                    .element = element,
                                                    .name = name,
                                                    .noise = noise,
                                                    .ratio_limit = ratio_limit,
                                                    .cpu_tolerance = tolerance});
}

constexpr auto kRows =
    hana::make_tuple(row<c10::Half>(Element::kFloat16, "float16", 1e-6, 1.002, 0x1p-11),
                     row<c10::BFloat16>(Element::kBFloat16, "bfloat16", 1e-4, 1.004, 0x1p-8),
                     row<float>(Element::kFloat32, "float32", 1e-8, 1.0002, 0x1p-14),
                     row<double>(Element::kFloat64, "float64", 1e-16, 1.0002, 0x1p-14));

constexpr double power_of_two(int exponent) {
  double value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}

/// Fills in what follows from the number format.
template <class T>
constexpr Precision complete(hana::basic_type<T> /*type*/, Precision precision) {
  using Limits = std::numeric_limits<T>;
  precision.roundoff = power_of_two(-Limits::digits);
  precision.smallest_normal = power_of_two(Limits::min_exponent - 1);
  precision.largest = power_of_two(Limits::max_exponent - 1) * (2 - (2 * precision.roundoff));
  return precision;
}

constexpr auto kTable = hana::unpack(
    kRows, [](auto... rows) { return std::array{complete(hana::first(rows), hana::second(rows))...}; });

}  // namespace

const Precision* find_precision(c10::ScalarType dtype) {
  for (const Precision& precision : kTable) {
    if (precision.dtype == dtype) return &precision;
  }
  return nullptr;
}

const Precision& precision_of(c10::ScalarType dtype) {
  if (const Precision* precision = find_precision(dtype)) return *precision;
  throw std::invalid_argument(std::string("expected float16, bfloat16, float32 or float64, got ") +
                              c10::toString(dtype));
}

const Precision* coarser(const Precision* a, const Precision* b) {
  if (a == nullptr || b == nullptr) return a == nullptr ? b : a;
  return a->roundoff >= b->roundoff ? a : b;
}

}  // namespace freebench::compare
