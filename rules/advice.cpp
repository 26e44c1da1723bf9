// The one table of advice.

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "common/precision.h"
#include "rules/thresholds.h"
#include "rules/verdict.h"

namespace freebench {
namespace {

struct Advice {
  Kind kind;
  const char* ops;  // an extended glob over the operator's name
  std::string_view text;
};

constexpr const char* kReductions = "@(allreduce*|*reduce_scatter*)";

// The first row that fits is used. "{wide}" stands for the next wider dtype.
constexpr auto kAdvice = std::to_array<Advice>({
    {Kind::kOverflow, kReductions, "Divide by the number of ranks before the sum, or reduce in {wide}."},
    {Kind::kAbsorption, kReductions, "Reduce in {wide} (in FSDP, set reduce_dtype), and round afterwards."},
    {Kind::kCancellation, kReductions, "Keep the values in {wide} until they have been reduced."},
    {Kind::kOverflow, "@(exp|expm1|sinh|cosh)?(_)",
     "Subtract the maximum or clamp the argument before the exponential, also in a branch that where() "
     "discards."},
    {Kind::kOverflow, "@(pow|square|*norm|var*|std*)?(_)",
     "Cast to {wide} before squaring, and cast back only after normalising."},
    {Kind::kOverflow, "@(*matmul|*mm|linear|einsum|*conv*)",
     "Scale an operand down before the product instead of the result after it, or compute it in {wide}."},
    {Kind::kOverflow, "@(to|type_as|copy_)",
     "The value does not fit this dtype: keep it wider, or clamp it to torch.finfo(dtype) before the cast."},
    {Kind::kOverflow, "@(*det|*prod)",
     "Work with logarithms (slogdet, a sum of logs) instead of the product."},
    {Kind::kOverflow, "*",
     "Compute this in {wide}, or rescale its inputs so that the result fits the dtype."},
    {Kind::kUnderflow, "@(*softmax|sigmoid|exp)?(_)",
     "Stay in log space (log_softmax, logsigmoid, logsumexp) instead of using the vanished probability."},
    {Kind::kUnderflow, "@(*det|*prod)",
     "Work with logarithms (slogdet, a sum of logs) instead of the product."},
    {Kind::kUnderflow, "@(to|type_as|copy_)",
     "Scale the values up before the cast (apply the loss scale first), or keep them in {wide}."},
    {Kind::kUnderflow, "*",
     "Keep these small values in {wide}, or scale them up, and use an epsilon that the dtype can hold."},
    {Kind::kNan, "@(*softmax|*attention*)",
     "Leave at least one position unmasked in every row, and zero such rows afterwards."},
    {Kind::kNan, "@(acos|asin|atanh|acosh|arccos|arcsin)?(_)",
     "Clamp the argument strictly inside the domain, where the derivative is finite, or use atan2."},
    {Kind::kNan, "@(sqrt|rsqrt|pow|log*|*norm|std*)?(_)",
     "Keep the argument above zero with a clamp or an epsilon placed before this call."},
    {Kind::kNan, "*",
     "Guard the inputs against 0/0, inf - inf and 0 * inf before this call; masking the result is too late."},
    {Kind::kCancellation, "@(to|type_as)", "Keep these values in {wide} until they have been subtracted."},
    {Kind::kCancellation, "*dist*",
     "Centre the points first, or take differences directly "
     "(compute_mode=\"donot_use_mm_for_euclid_dist\")."},
    {Kind::kCancellation, "*",
     "Nearly equal values cancel here: centre the data first, use var, expm1 or log1p, or compute the "
     "operands in {wide}."},
    {Kind::kAbsorption, "@(embedding*|index*|scatter*|cumsum*|gather)",
     "Accumulate in {wide} and round once at the end."},
    {Kind::kAbsorption, "*",
     "The increments are too small for the total's dtype: keep the total in {wide} (for a weight: the "
     "weight itself, or a master copy), or use Kahan summation."},
    {Kind::kRounding, "@(to|type_as|copy_|arange|linspace)",
     "Keep this value in {wide} until the operator that magnifies its rounding has used it."},
    {Kind::kRounding, "*", "Compute this, and what uses its result, in {wide}, and round afterwards."},
    {Kind::kIllConditioned, "*@(svd|eig)*",
     "Vectors of nearly equal singular values or eigenvalues are unstable: avoid them, separate the values, "
     "or use {wide}."},
    {Kind::kIllConditioned, "*@(lstsq|solve|inv|cholesky)*",
     "Centre and scale the columns, add a ridge or set the rank cut-off yourself, or solve in {wide}."},
    {Kind::kIllConditioned, "*",
     "The result magnifies tiny changes of its inputs: reformulate it, or keep inputs and result in {wide}."},
    {Kind::kInaccurateKernel, "*",
     "This kernel is less accurate than its inputs allow: use another formulation, layout or backend, or "
     "{wide}."},
    {Kind::kCompiler, "*",
     "Only the compiled code has this error: leave the line out of it (torch.compiler.disable), or compute "
     "it in {wide}; and report the reproducer to PyTorch."},
    {Kind::kWrongGradient, "*",
     "Correct this backward, and test it with torch.autograd.gradcheck on inputs and output gradients like "
     "these."},
    {Kind::kQuantization, "*",
     "Take the scale from the values that it is used for, in float32, with one for each row or block."},
    {Kind::kMismatch, "*",
     "More precision will not help: compare the arguments, masks and positions that the two runs give this "
     "call."},
    {Kind::kLeak, "*",
     "Give this call the mask or the boundaries too, or replace the values from `others` before it."},
    {Kind::kNondeterministic, "*",
     "Equal inputs gave different results: use torch.use_deterministic_algorithms(True), or accumulate in "
     "{wide}."},
});

}  // namespace

const char* severity_of(double error, bool is_minor) {
  if (is_minor || error < rules::kMediumSeverity) return "low";
  return error < rules::kHighSeverity ? "medium" : "high";
}

std::string workaround_for(const Verdict& verdict, const std::string& package) {
  if (package.empty()) return {};
  const std::string report = "report it to the authors of " + package.substr(0, package.find(' '));
  constexpr std::array kNotOfPrecision{Kind::kWrongGradient, Kind::kMismatch, Kind::kLeak,
                                       Kind::kNondeterministic};
  if (verdict.kind == Kind::kQuantization)
    return "Choose a finer scale or a wider format in its settings, or leave this module unquantised; or " +
           report + '.';
  if (verdict.kind == Kind::kCompiler)
    return "Leave this module out of torch.compile, and report it to PyTorch.";
  if (verdict.is_shared || std::ranges::count(kNotOfPrecision, verdict.kind) > 0)
    return "More precision will not help. Check the inputs and settings that you give it; if they are "
           "valid, " +
           report + '.';
  const bool is_of_range = verdict.kind == Kind::kOverflow || verdict.kind == Kind::kUnderflow;
  const std::string setting = verdict.dtype == "float16" && is_of_range
                                  ? "use bfloat16 or float32 in place of float16, or "
                              : verdict.dtype.ends_with("16") ? "use float32 for this part, or "
                                                              : "";
  return "Without editing it, you can " + setting +
         "let `freebench rescue` make a plan that keeps just this wide. You "
         "can also " +
         report + '.';
}

std::string advice_for(Kind kind, const std::string& op, std::string_view dtype, Stage stage) {
  if (lacks_loss_scale(kind, dtype, stage))
    return "Scale the loss up before backward (torch.amp.GradScaler), or train in bfloat16.";
  constexpr std::string_view kSlot = "{wide}";
  const std::string name = op.substr(op.find('.') + 1);
  if (kind == Kind::kNondeterministic && op.starts_with("triton."))
    return "Look for programs that store to the same address, and for loads from a tensor that came from "
           "empty().";
  for (const Advice& advice : kAdvice) {
    if (advice.kind != kind || fnmatch(advice.ops, name.c_str(), FNM_EXTMATCH) != 0) continue;
    std::string text(advice.text);
    if (const std::size_t at = text.find(kSlot); at != std::string::npos) {
      text.replace(at, kSlot.size(),
                   dtype == kTFloat32.name       ? "float32 without TF32"
                   : dtype.starts_with("float8") ? "bfloat16"
                   : dtype.ends_with("16")       ? "float32"
                                                 : "float64");
    }
    return text;
  }
  return {};
}

}  // namespace freebench
