// oneDNN's LSTM: one layer, in one direction.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "intercept/references.h"

namespace freebench::perturb {
namespace {

/// Forward and backward begin with the same arguments: input, two weights, two biases, and the first states.
class Lstm {
 public:
  explicit Lstm(const ReferenceCall& call)
      : call_(call), is_reversed_(call["reverse"].toBool()), input_(in_order(argument(0))) {
    at::Tensor from_inputs = input_.matmul(argument(1).t());
    if (call["has_biases"].toBool()) from_inputs = from_inputs.add(argument(3)).add(argument(4));
    hidden_ = {argument(5).reshape({input_.size(1), -1})};
    cells_ = {argument(6).reshape({input_.size(1), -1})};
    for (const at::Tensor& own : from_inputs.unbind()) {
      const std::vector<at::Tensor> sums = own.addmm(hidden_.back(), argument(2).t()).chunk(4, 1);
      const Gates& gates =
          gates_.emplace_back(Gates{sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()});
      cells_.push_back(gates.forget.mul(cells_.back()).addcmul(gates.input, gates.cell));
      hidden_.push_back(gates.output.mul(cells_.back().tanh()));
    }
  }

  [[nodiscard]] std::vector<c10::IValue> forward() const {
    return {in_order(at::stack(at::TensorList(hidden_).slice(1))), hidden_.back().reshape_as(argument(5)),
            cells_.back().reshape_as(argument(6))};
  }

  [[nodiscard]] std::vector<c10::IValue> backward() const {
    const auto gradient = [&](const char* name, const at::Tensor& of) {
      const at::Tensor given = call_[name].toOptional<at::Tensor>().value_or(at::Tensor());
      return given.defined() ? given.reshape_as(of) : at::zeros_like(of);
    };
    const at::Tensor of_outputs = in_order(gradient("grad_output", call_["output"].toTensor()));
    at::Tensor of_hidden = gradient("grad_hy", hidden_[0]);
    at::Tensor of_cell = gradient("grad_cy", cells_[0]);
    std::vector<at::Tensor> of_sums(gates_.size());
    for (std::int64_t t = std::ssize(gates_) - 1; t >= 0; --t) {
      const auto& [input, forget, cell, output] = gates_[t];
      const auto slope = [](const at::Tensor& sigmoid) { return sigmoid.sub(sigmoid.square()); };
      const at::Tensor squashed = cells_[t + 1].tanh();
      of_hidden = of_hidden.add(of_outputs[t]);
      of_cell = of_cell.addcmul(of_hidden.mul(output), squashed.square().neg().add(1));
      of_sums[t] = at::cat(
          {of_cell.mul(cell).mul(slope(input)), of_cell.mul(cells_[t]).mul(slope(forget)),
           of_cell.mul(input).mul(cell.square().neg().add(1)), of_hidden.mul(squashed).mul(slope(output))},
          1);
      of_hidden = of_sums[t].mm(argument(2));
      of_cell = of_cell.mul(forget);
    }
    const at::Tensor all = at::stack(of_sums);
    const auto of_weight = [&](const at::Tensor& read) {
      return all.flatten(0, 1).t().mm(read.flatten(0, 1));
    };
    const auto of_bias = [&] {
      return call_["has_biases"].toBool() ? all.sum(at::IntArrayRef{0, 1}) : at::Tensor();
    };
    return {in_order(all.matmul(argument(1))),
            of_weight(input_),
            of_weight(at::stack(at::TensorList(hidden_).slice(0, gates_.size()))),
            of_bias(),
            of_bias(),
            of_hidden.reshape_as(argument(5)),
            of_cell.reshape_as(argument(6))};
  }

 private:
  struct Gates {
    at::Tensor input, forget, cell, output;
  };

  [[nodiscard]] const at::Tensor& argument(std::size_t index) const {
    return call_.arguments[index].toTensor();
  }
  [[nodiscard]] at::Tensor in_order(const at::Tensor& steps) const {
    return is_reversed_ ? steps.flip(0) : steps;
  }

  const ReferenceCall& call_;
  bool is_reversed_;
  at::Tensor input_;
  std::vector<at::Tensor> hidden_;  // before the first step, and after each
  std::vector<at::Tensor> cells_;
  std::vector<Gates> gates_;
};

const bool kLstm = intercept::add_reference({"aten::mkldnn_rnn_layer"},
                                            [](const ReferenceCall& call) { return Lstm(call).forward(); });
const bool kLstmBackward = intercept::add_reference(
    {"aten::mkldnn_rnn_layer_backward"}, [](const ReferenceCall& call) { return Lstm(call).backward(); });

}  // namespace
}  // namespace freebench::perturb
