// What real batches do sooner or later.
#include <array>
#include <cmath>
#include <sstream>

#include "perturb/domain.h"
#include "perturb/mutation.h"

namespace freebench::perturb {
namespace {

std::string in_short(double number) {
  std::ostringstream text;
  text.precision(3);
  text << number;
  return text.str();
}

/// A view of an input, which is undefined if it has none such.
struct Chosen {
  at::Tensor view;
  std::string name;
};

Chosen all_of(const Mutating& input) { return {input.values, "{}"}; }

Chosen row_of(const Mutating& input) {
  if (input.values.dim() < 2) return {};
  const std::int64_t index = input.draw % input.values.size(0);
  return {input.values[index], "row " + std::to_string(index) + " of {}"};
}

Chosen indexed(const Mutating& input, std::int64_t dims_left) {
  Chosen part{input.values, "{}["};
  for (std::int64_t draw = input.draw; part.view.dim() > dims_left;) {
    const std::int64_t size = part.view.size(0);
    part.name += (part.name.back() == '[' ? "" : ", ") + std::to_string(draw % size);
    part.view = part.view[draw % size];
    draw /= size;
  }
  return {part.view, part.name + "]"};
}

Chosen vector_of(const Mutating& input) { return input.values.dim() > 2 ? indexed(input, 1) : Chosen(); }
Chosen value_of(const Mutating& input) { return input.values.dim() > 0 ? indexed(input, 0) : all_of(input); }

Chosen column_of(const Mutating& input) {
  if (input.values.dim() < 2) return {};
  const std::int64_t index = input.draw % input.values.size(-1);
  return {input.values.select(-1, index), "{}[..., " + std::to_string(index) + "]"};
}

std::string filled(const at::Tensor& part, double value) {
  part.fill_(value);
  if (part.numel() == 1) return "is " + in_short(value);
  return value == 0 ? "is all zeros" : "is all " + in_short(value);
}

/// `amount` of the way from the part's mean.
std::string filled_towards(const Mutating& input, const at::Tensor& part, double bound) {
  const bool is_gradual = !input.domain.is_discrete() && bound != 0;
  return filled(part, is_gradual
                          ? std::lerp(part.nan_to_num(0, 0, 0).mean().item<double>(), bound, input.amount)
                          : bound);
}

std::string zeroed(const Mutating& input, const at::Tensor& part) {
  const bool may_be_zero = !input.domain.is_discrete() || input.domain.low() == 0 || input.domain.high() == 0;
  return may_be_zero ? filled(part, 0) : "";
}
std::string at_least(const Mutating& input, const at::Tensor& part) {
  return filled_towards(input, part, input.domain.low());
}
std::string at_most(const Mutating& input, const at::Tensor& part) {
  return filled_towards(input, part, input.domain.high());
}
std::string constant(const Mutating& /*input*/, const at::Tensor& part) {
  return filled(part, part.flatten()[0].item<double>());
}

std::string scaled(const Mutating& input, const at::Tensor& part, double power) {
  if (input.domain.is_discrete()) return "";
  const double factor = std::pow(input.domain.reach(), power * input.amount);
  const bool is_cut =
      part.mul_(factor).nan_to_num(0, 0, 0).max().item<double>() > 1 && input.domain.high() == 1;
  return "is " + in_short(factor) + " times as large" + (is_cut ? ", but at most 1" : "");
}
std::string grown(const Mutating& input, const at::Tensor& part) { return scaled(input, part, 1); }
std::string shrunk(const Mutating& input, const at::Tensor& part) { return scaled(input, part, -1); }

/// Values far from zero and near each other are what cancels.
std::string crowded(const Mutating& input, const at::Tensor& part, double bound, double least_spread) {
  if (input.domain.is_discrete() || bound == 0) return "";
  const double spread = std::pow(least_spread, input.amount);
  const double centre = (bound * input.amount * (1 - spread));
  part.mul_(spread).add_(centre);
  return "is " + in_short(centre) + " plus " + in_short(spread) + " times itself";
}
std::string raised(const Mutating& input, const at::Tensor& part) {
  return crowded(input, part, input.domain.high(), 0.1);
}
std::string lowered(const Mutating& input, const at::Tensor& part) {
  return crowded(input, part, input.domain.low(), 0.1);
}
std::string nearly_constant(const Mutating& input, const at::Tensor& part) {
  return crowded(input, part, input.domain.high(), 0.01);
}

using Select = Chosen (*)(const Mutating&);
using Change = std::string (*)(const Mutating&, const at::Tensor&);

bool add_edges() {
  auto add = [rank = 0](const char* name, Select select, Change change) mutable {
    add_mutation(name, rank += 2, [=](Mutating& input) {
      const Chosen part = select(input);
      const std::string done = part.view.defined() ? change(input, part.view) : "";
      return done.empty() ? done : part.name + ' ' + done;
    });
  };
  add("zero row", row_of, zeroed);
  add("larger", all_of, grown);
  add("constant row", row_of, constant);
  add("least row", row_of, at_least);
  add("most row", row_of, at_most);
  add("zero value", value_of, zeroed);
  add("most value", value_of, at_most);
  add("least value", value_of, at_least);
  add("zero vector", vector_of, zeroed);
  add("constant vector", vector_of, constant);
  add("zero column", column_of, zeroed);
  add("constant column", column_of, constant);
  add("raised", all_of, raised);
  add("lowered", all_of, lowered);
  add("nearly constant", all_of, nearly_constant);
  add("smaller", all_of, shrunk);
  add("constant", all_of, constant);
  add("zero", all_of, zeroed);
  add("all padding", all_of, [](const Mutating& input, const at::Tensor& part) {
    return input.domain.is_discrete() ? at_least(input, part) : "";
  });
  return true;
}
const bool kEdges = add_edges();

/// Two slices along `dim`, of which the first becomes the second times `sign`.
std::string repeated(const Mutating& input, std::int64_t dim, double sign) {
  if (input.values.dim() <= dim + (dim > 0 ? 1 : 0) || input.values.size(dim) < 2) return "";
  if (sign < 0 && (input.domain.is_discrete() || input.domain.low() == 0 || input.domain.high() == 0))
    return "";
  const std::int64_t index = input.draw % input.values.size(dim);
  const std::int64_t other = (index + 1) % input.values.size(dim);
  input.values.select(dim, index).copy_(input.values.select(dim, other).mul(sign));
  const std::string opening = dim > 0 ? "{}[:, " : "{}[";
  return opening + std::to_string(index) + "] is " + (sign < 0 ? "the opposite of " : "equal to ") + opening +
         std::to_string(other) + "]";
}

const bool kEqualRows = add_mutation("equal rows", 5, [](Mutating& input) { return repeated(input, 0, 1); });
const bool kEqualTokens =
    add_mutation("equal tokens", 19, [](Mutating& input) { return repeated(input, 1, 1); });
const bool kOppositeRows =
    add_mutation("opposite rows", 25, [](Mutating& input) { return repeated(input, 0, -1); });

const bool kPaddedOnTheLeft = add_mutation("reversed", 11, [](Mutating& input) {
  if (!input.domain.is_discrete() || input.values.dim() < 2) return "";
  input.values.copy_(input.values.flip(-1));
  return "the rows of {} are reversed";
});

const bool kOneLeft = add_mutation("one left", 13, [](Mutating& input) {
  const Chosen row = input.values.dim() == 1 ? all_of(input) : row_of(input);
  if (!input.domain.is_discrete() || !row.view.defined()) return std::string();
  row.view.fill_(input.domain.low()).select(-1, 0).fill_(input.domain.high());
  return row.name + " is " + in_short(input.domain.low()) + " but for its first value";
});

}  // namespace
}  // namespace freebench::perturb
