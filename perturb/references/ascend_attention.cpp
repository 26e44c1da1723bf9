// The reference of npu_fusion_attention: its layouts and sparse modes, brought to one Attention.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>

#include "common/skip.h"
#include "intercept/references.h"
#include "perturb/references/attention.h"

namespace freebench::perturb::ascend {
namespace {

class FusionAttention {
 public:
  explicit FusionAttention(const ReferenceCall& call)
      : call_(call), layout_(call["input_layout"].toStringRef()), heads_(call["head_num"].toInt()) {
    if (call["keep_prob"].toDouble() < 1) throw Skipped{Skip::kOtherDraws};
    if (given("sink").defined() || call["sparse_mode"].toInt() > kCompressedPrefix)
      throw Skipped{Skip::kNoKernel};
    query_ = heads_second(given("query"), heads_);
    const std::int64_t key_heads = given("key").size(-1) / query_.size(3);  // where the heads are merged
    key_ = heads_second(given("key"), key_heads);
    value_ = heads_second(given("value"), key_heads);
    const auto ends = [&](const char* name, const at::Tensor& all) {
      return layout_ == "TND" ? call[name].toIntVector() : std::vector{all.size(2)};
    };
    const std::vector keys = ends("actual_seq_kvlen", key_);
    Part part{};
    for (const std::int64_t end : ends("actual_seq_qlen", query_)) {
      part = {part.last_query, end, part.last_key, keys.at(parts_.size())};
      if (end < part.first_query) break;  // the list is padded with zeros
      parts_.push_back(part);
    }
  }

  [[nodiscard]] std::vector<c10::IValue> forward() const {
    std::vector<at::Tensor> outputs;
    const at::Tensor maxima = layout_ == "TND"
                                  ? query_.new_zeros({query_.size(2), heads_, kCopies})
                                  : query_.new_zeros({query_.size(0), heads_, query_.size(2), kCopies});
    const at::Tensor sums = maxima.clone();
    for (const Part& part : parts_) {
      const Attention attention = attention_of(part);
      const auto [output, log_sums] = attention.forward();
      const at::Tensor largest = attention.largest_scores().nan_to_num(0, 0, 0);
      outputs.push_back(output);
      statistics_of(maxima, part).copy_(largest.unsqueeze(-1));
      statistics_of(sums, part).copy_(log_sums.detach().sub(largest).exp().unsqueeze(-1));
    }
    return {laid_out(outputs), maxima, sums};
  }

  [[nodiscard]] std::vector<c10::IValue> backward() const {
    std::array<std::vector<at::Tensor>, 3> gradients;
    for (const Part& part : parts_) {
      const auto rows = [&](const char* name) {
        return heads_second(given(name), heads_).slice(2, part.first_query, part.last_query);
      };
      const auto first_copy = [&](const char* name) { return statistics_of(given(name), part).select(3, 0); };
      const Attention attention = attention_of(part);
      const auto [output, log_sums] =
          given("attention_in").defined() && given("softmax_sum").defined()
              ? std::array{rows("attention_in"),
                           first_copy("softmax_sum").log().add(first_copy("softmax_max"))}
              : attention.forward();
      const auto own = attention.backward(rows("dy"), output, log_sums, /*with_bias=*/false);
      for (std::size_t i = 0; i < gradients.size(); ++i) gradients.at(i).push_back(own.at(i));
    }
    return {laid_out(gradients[0]), laid_out(gradients[1]), laid_out(gradients[2])};
  }

 private:
  enum SparseMode : std::uint8_t {
    kDefault,
    kAllMask,
    kLeftUp,
    kRightDown,
    kBand,
    kPrefix,
    kCompressedPrefix
  };
  struct Part {
    std::int64_t first_query, last_query, first_key, last_key;
  };
  static constexpr std::int64_t kCopies = 8;  // of each row's statistic

  [[nodiscard]] at::Tensor given(const char* name) const {
    const c10::IValue value = call_[name];
    return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() > 0 ? value.toTensor()
                                                                                          : at::Tensor();
  }

  [[nodiscard]] at::Tensor heads_second(const at::Tensor& tensor, std::int64_t heads) const {
    if (layout_ == "BNSD") return tensor;
    if (layout_ == "BSND") return tensor.transpose(1, 2);
    if (layout_ == "TND") return tensor.transpose(0, 1).unsqueeze(0);
    if (layout_ == "BSH") return tensor.unflatten(2, {heads, -1}).transpose(1, 2);
    if (layout_ == "SBH") return tensor.unflatten(2, {heads, -1}).permute({1, 2, 0, 3});
    throw Skipped{Skip::kNoKernel};
  }

  [[nodiscard]] at::Tensor laid_out(const std::vector<at::Tensor>& parts) const {
    at::Tensor all = at::cat(parts, 2);
    if (layout_ == "BNSD") return all;
    if (layout_ == "TND") return all[0].transpose(0, 1).contiguous();
    if (layout_ == "SBH") return all.permute({2, 0, 1, 3}).flatten(2).contiguous();
    return (layout_ == "BSH" ? all.transpose(1, 2).flatten(2) : all.transpose(1, 2)).contiguous();
  }

  /// A view, as [batch, heads, queries, copies]. Of packed sequences, each has its heads first by default.
  [[nodiscard]] at::Tensor statistics_of(const at::Tensor& all, const Part& part) const {
    if (layout_ != "TND") return all;
    const at::Tensor own = all.slice(0, part.first_query, part.last_query);
    const c10::IValue layout = call_["softmax_layout"];
    if (layout.isString() && layout.toStringRef() == "TND") return own.transpose(0, 1).unsqueeze(0);
    return own.reshape({1, heads_, own.size(0), kCopies});
  }

  /// True where a key is hidden. Undefined if the mode says all, and the mask is only its compressed picture.
  [[nodiscard]] at::Tensor mask_of(const Part& part, std::int64_t mode) const {
    const std::int64_t queries = part.last_query - part.first_query;
    const std::int64_t keys = part.last_key - part.first_key;
    if (mode >= kLeftUp && mode <= kBand) return {};
    if (mode != kCompressedPrefix) {
      const at::Tensor mask = given("atten_mask");
      return mask.defined() ? mask.slice(-2, 0, queries).slice(-1, 0, keys).to(at::kBool) : mask;
    }
    const std::vector prefixes = call_["prefix"].toIntVector();
    const at::Tensor is_later =
        query_.new_ones({query_.size(0), 1, queries, keys}, at::kBool).triu(keys - queries + 1);
    for (std::int64_t i = 0; i < is_later.size(0); ++i)
      is_later[i].slice(-1, 0, prefixes.at(i + (&part - parts_.data()))).fill_(false);
    return is_later;
  }

  [[nodiscard]] Attention attention_of(const Part& part) const {
    const std::int64_t mode = call_["sparse_mode"].toInt();
    const c10::IValue scale = call_["scale"];
    Attention made{.query = query_.slice(2, part.first_query, part.last_query),
                   .key = key_.slice(2, part.first_key, part.last_key),
                   .value = value_.slice(2, part.first_key, part.last_key),
                   .scale = (scale.isNone() ? call_["scale_value"] : scale).toDouble(),
                   .is_from_the_end = mode == kRightDown || mode == kBand};
    if (mode == kLeftUp || mode == kRightDown) made.right = 0;
    if (mode == kBand || (mode == kDefault && given("atten_mask").defined())) {
      made.left = call_["pre_tockens"].toInt();
      made.right = call_["next_tockens"].toInt();
    }
    if (const at::Tensor bias = given("pse"); bias.defined()) {
      const std::array scores{query_.size(0), heads_, query_.size(2), key_.size(2)};
      if (layout_ == "TND" || !at::is_expandable_to(bias.sizes(), scores)) throw Skipped{Skip::kNoKernel};
      made.bias = bias.mul(made.scale);  // it is added before the scores are scaled
    }
    if (const at::Tensor mask = mask_of(part, mode); mask.defined())
      made.bias =
          (made.bias.defined() ? made.bias : query_.new_zeros({})).where(mask.logical_not(), -HUGE_VAL);
    return made;
  }

  const ReferenceCall& call_;
  std::string layout_;
  std::int64_t heads_;
  at::Tensor query_, key_, value_;
  std::vector<Part> parts_;
};

// msprobe has the second name for it on a GPU.
const bool kForward =
    intercept::add_reference({"npu::npu_fusion_attention", "npu::gpu_fusion_attention"},
                             [](const ReferenceCall& call) { return FusionAttention(call).forward(); });
const bool kBackward =
    intercept::add_reference({"npu::npu_fusion_attention_grad"},
                             [](const ReferenceCall& call) { return FusionAttention(call).backward(); });

}  // namespace
}  // namespace freebench::perturb::ascend
