// The references of the accelerators' attention kernels: their layouts and spellings, brought to one
// Attention.
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <map>
#include <numbers>

#include "common/precision.h"
#include "common/skip.h"
#include "intercept/references.h"
#include "perturb/references/attention.h"

namespace freebench::perturb {
namespace {

/// By torch's name for it, or by that of a package.
c10::IValue argument(const ReferenceCall& call, std::string_view name) {
  static const std::multimap<std::string_view, std::string_view> others{
      {"query", "q"},          {"key", "k"},
      {"value", "v"},          {"scale", "softmax_scale"},
      {"is_causal", "causal"}, {"logsumexp", "softmax_lse"},
      {"logsumexp", "lse"}};
  for (auto [other, end] = others.equal_range(name); other != end; ++other) {
    if (call.schema.argumentIndexWithName(other->second)) return call[other->second];
  }
  return call[name];
}

/// The first of these arguments that the operator has, and that holds something.
c10::IValue given(const ReferenceCall& call, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    c10::IValue value = call[name];
    if (value.isTensor() ? value.toTensor().defined() && value.toTensor().numel() > 0 : !value.isNone())
      return value;
  }
  return {};
}

at::Tensor tensor_given(const ReferenceCall& call, std::initializer_list<const char*> names) {
  return given(call, names).toOptional<at::Tensor>().value_or(at::Tensor());
}

/// One call, as one sequence of each batch entry, or as several that are packed one after another.
class FusedAttention {
 public:
  explicit FusedAttention(const ReferenceCall& call) : call_(call), name_(call.schema.name()) {
    if (call["dropout_p"].toOptional<double>() > 0) throw Skipped{Skip::kOtherDraws};
    const bool has_other_features =
        !given(call, {"seqused_k", "seqused_q", "sequed_k", "sequed_q", "seqlen_k", "alibi_slopes",
                      "block_table", "page_table", "grad_logsumexp", "grad_lse", "leftpad_k", "k_new", "qv",
                      "out_", "kv_batch_idx", "rotary_cos"})
             .isNone();
    if (has_other_features || call["softcap"].toOptional<double>() > 0 ||
        call["attention_chunk"].toOptional<std::int64_t>() > 0)
      throw Skipped{Skip::kNoKernel};
    const bool is_inner = !name_.starts_with("aten::_scaled_dot");
    const at::Tensor query_starts = tensor_given(call, {"cum_seq_q", "cu_seq_q", "cu_seqlens_q"});
    is_packed_ = is_inner && query_starts.defined();
    has_heads_second_ = !is_packed_ && (!is_inner || is_a("cudnn"));
    if (!is_packed_) {
      parts_.push_back({0, heads_second(argument(call, "query").toTensor()).size(2), 0,
                        heads_second(argument(call, "key").toTensor()).size(2)});
      return;
    }
    const at::Tensor starts =
        at::cat({query_starts, tensor_given(call, {"cum_seq_k", "cu_seq_k", "cu_seqlens_k"})})
            .cpu()
            .to(at::kLong);
    const auto* queries = starts.const_data_ptr<std::int64_t>();
    const auto* keys = queries + query_starts.numel();
    for (std::int64_t i = 0; i + 1 < query_starts.numel(); ++i)
      parts_.push_back({queries[i], queries[i + 1], keys[i], keys[i + 1]});
  }

  [[nodiscard]] std::vector<c10::IValue> forward() const {
    std::vector<at::Tensor> outputs;
    const at::Tensor log_sums =
        call_.results.size() > 1 && call_.results[1].defined() && call_.results[1].numel() > 0
            ? argument(call_, "query").toTensor().new_zeros(call_.results[1].sizes())
            : at::Tensor();
    for (const Part& part : parts_) {
      const auto [output, own_log_sums] = attention_of(part).forward();
      outputs.push_back(output);
      if (log_sums.defined()) log_sums_of(log_sums, part).copy_(own_log_sums.detach());
    }
    if (!call_.schema.is_mutable()) return {laid_out_as(outputs, "query"), log_sums};
    call_["out"].toTensor().copy_(laid_out_as(outputs, "query"));
    return {log_sums};
  }

  [[nodiscard]] std::vector<c10::IValue> backward() const {
    const c10::IValue mask = call_["grad_input_mask"];
    const bool with_bias = tensor_given(call_, {"attn_bias", "bias"}).defined() &&
                           (mask.isList() ? mask.toBoolList().get(3)
                                          : call_["bias_requires_grad"].toOptional<bool>().value_or(false));
    std::array<std::vector<at::Tensor>, 4> gradients;
    for (const Part& part : parts_) {
      const auto rows = [&](const at::Tensor& all) {
        return heads_second(all).slice(2, part.first_query, part.last_query);
      };
      const auto own =
          attention_of(part).backward(rows(call_.arguments[0].toTensor()), rows(call_["out"].toTensor()),
                                      log_sums_of(argument(call_, "logsumexp").toTensor(), part), with_bias);
      for (std::size_t i = 0; i < own.size(); ++i) gradients.at(i).push_back(own.at(i));
    }
    std::vector<c10::IValue> results{laid_out_as(gradients[0], "query"), laid_out_as(gradients[1], "key"),
                                     laid_out_as(gradients[2], "value")};
    if (with_bias) results.emplace_back(gradients[3][0]);
    if (!name_.starts_with("flash_attn")) return results;
    for (std::size_t i = 0; const char* name : {"dq", "dk", "dv"}) {
      if (const at::Tensor out = tensor_given(call_, {name}); out.defined()) out.copy_(results[i].toTensor());
      ++i;
    }
    return {};
  }

 private:
  struct Part {
    std::int64_t first_query, last_query, first_key, last_key;
  };

  [[nodiscard]] bool is_a(const char* kernel) const { return name_.find(kernel) != std::string::npos; }

  [[nodiscard]] at::Tensor heads_second(const at::Tensor& tensor) const {
    const at::Tensor batched = tensor.dim() == 3 ? tensor.unsqueeze(0) : tensor;
    return has_heads_second_ ? batched : batched.transpose(1, 2);
  }

  [[nodiscard]] at::Tensor laid_out_as(const std::vector<at::Tensor>& parts, const char* name) const {
    const at::Tensor joined = parts.size() == 1 ? parts[0] : at::cat(parts, 2);
    const at::Tensor batched = has_heads_second_ ? joined : joined.transpose(1, 2);
    return argument(call_, name).toTensor().dim() == 3 ? batched.squeeze(0) : batched;
  }

  /// A view, as [batch, heads, queries]. Kernels pad them, and pack them each in its own way.
  [[nodiscard]] at::Tensor log_sums_of(const at::Tensor& all, const Part& part) const {
    const std::int64_t count = part.last_query - part.first_query;
    if (!is_packed_) return (all.dim() == 4 ? all.squeeze(3) : all).slice(2, 0, count);
    if (is_a("efficient")) return all.narrow(0, &part - parts_.data(), 1).slice(2, 0, count);
    return (all.dim() == 3 ? all.squeeze(2).t() : all)
        .slice(1, part.first_query, part.last_query)
        .unsqueeze(0);
  }

  /// float8 operands come with a scale for each batch entry and each head of the keys.
  [[nodiscard]] at::Tensor scaled_back(const at::Tensor& levels, const char* name, const Part& part) const {
    const at::Tensor scales = tensor_given(call_, {name});
    if (!scales.defined()) return levels;
    const at::Tensor own = is_packed_ ? scales.narrow(0, &part - parts_.data(), 1) : scales;
    return levels.unflatten(1, {own.size(1), -1})
        .mul(own.reshape({own.size(0), own.size(1), 1, 1, 1}))
        .flatten(1, 2);
  }

  /// The memory-efficient kernel multiplies by log2(e) in float32, where the least numbers become -inf.
  [[nodiscard]] at::Tensor bias() const {
    at::Tensor given = tensor_given(call_, {"attn_bias", "bias"});
    if (!given.defined() || !is_a("efficient")) return given;
    return given.masked_fill(given.lt(-kFloat32.largest / std::numbers::log2e), -HUGE_VAL);
  }

  [[nodiscard]] Attention attention_of(const Part& part) const {
    const auto keys = [&](const char* name) {
      return heads_second(argument(call_, name).toTensor()).slice(2, part.first_key, part.last_key);
    };
    const auto number = [&](const char* name, std::int64_t least) {
      const auto value = call_[name].toOptional<std::int64_t>();
      return value >= least ? value : std::nullopt;
    };
    Attention made{
        .query = scaled_back(
            heads_second(argument(call_, "query").toTensor()).slice(2, part.first_query, part.last_query),
            "q_descale", part),
        .key = scaled_back(keys("key"), "k_descale", part),
        .value = scaled_back(keys("value"), "v_descale", part),
        .bias = bias(),
        .is_from_the_end = is_a("flash") || is_a("varlen") || number("custom_mask_type", 2),
        .left = number("window_size_left", 0),
        .right = number("window_size_right", 0)};
    if (is_packed_ && made.bias.defined()) throw Skipped{Skip::kNoKernel};
    made.scale = argument(call_, "scale").toOptional<double>().value_or(1 / std::sqrt(made.query.size(-1)));
    if (const c10::IValue window = call_["window_size"]; window.isList()) {
      const std::vector<std::int64_t> sides = window.toIntVector();
      if (sides.at(0) >= 0) made.left = sides[0];
      if (sides.at(1) >= 0) made.right = sides[1];
    } else if (const auto size = number("window_size", 1)) {
      made.left = *size - 1;
    }
    if (argument(call_, "is_causal").toOptional<bool>().value_or(false) || number("custom_mask_type", 1))
      made.right = 0;
    return made;
  }

  const ReferenceCall& call_;
  const std::string& name_;
  bool is_packed_;
  bool has_heads_second_;
  std::vector<Part> parts_;
};

const bool kAttention = intercept::add_reference(
    {"aten::_scaled_dot_product_flash_attention", "aten::_scaled_dot_product_efficient_attention",
     "aten::_scaled_dot_product_cudnn_attention", "aten::_scaled_dot_product_fused_attention_overrideable",
     "aten::_flash_attention_forward", "aten::_efficient_attention_forward", "aten::_cudnn_attention_forward",
     "flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward",
     "flash_attn_3::_flash_attn_forward", "torch_attn::_varlen_attn", "torch_attn::_varlen_attn_out",
     "aten::_flash_attention_forward_no_dropout_inplace",
     "aten::_cudnn_attention_forward_no_dropout_inplace"},
    [](const ReferenceCall& call) { return FusedAttention(call).forward(); });

const bool kAttentionBackward = intercept::add_reference(
    {"aten::_scaled_dot_product_flash_attention_backward",
     "aten::_scaled_dot_product_efficient_attention_backward",
     "aten::_scaled_dot_product_cudnn_attention_backward",
     "aten::_scaled_dot_product_fused_attention_overrideable_backward", "aten::_flash_attention_backward",
     "aten::_efficient_attention_backward", "aten::_cudnn_attention_backward",
     "flash_attn::_flash_attn_backward", "flash_attn::_flash_attn_varlen_backward",
     "flash_attn_3::_flash_attn_backward", "torch_attn::_varlen_attn_backward"},
    [](const ReferenceCall& call) { return FusedAttention(call).backward(); });

}  // namespace
}  // namespace freebench::perturb
