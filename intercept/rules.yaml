# What an operator's schema does not say. Entries are globs over "namespace::name"; the file is built into the library.
# The code asks by op.is(Family::kOnlySends) for only_sends, and so on; the build makes that enum from this file.

# These communicate, whatever their schemas claim. A second run on one rank would hang the job.
collective: ["c10d::*", "*c10d_functional*::*", "_dtensor::*", "symm_mem::*"]

# Those to which the others come down. Their arguments named input* are sent, output* received, and `tensors` both.
transfers: ["c10d::!(*barrier*|check_for_nan)"]
# FSDP2 copies gradients into the buffer that it sends.
only_sends: ["c10d::send", "fsdp::chunk_cat*"]
only_receives: ["c10d::recv*"]
# Those that combine the ranks' values, with a result on every rank.
reductions: ["c10d::@(allreduce*|*reduce_scatter*)"]

# These only call other operators, which a trace follows.
wraps_kernels: ["*c10d_functional*::*", "_dtensor::*", "fsdp::*"]

# How a backend may put a result into place while the program waits for it.
delivers: ["aten::copy_"]

# A tensor that is built from a literal enters through these, as an argument.
lifts_literal: ["aten::lift_fresh"]

# These change or report a tensor's description, not its values.
bookkeeping:
  - "profiler::*"
  - "prim::*"
  - "fsdp::*"
  - "inductor::*"
  - "aten::@(set_|set_data|resize_|resize_as_|_resize_output_|_backward)"
  - "aten::@(pin_memory|_pin_memory|_lazy_clone|_cudnn_rnn_flatten_weight)"
  - "aten::_amp_*"

# Views whose schemas do not say so, and calls that write nothing although theirs do.
view:
  - "aten::@(_unsafe_view|unsafe_split*|unsafe_chunk|data|broadcast_tensors|meshgrid|atleast_?d)"
  - "aten::@(requires_grad_|record_stream|rename_)"

# How autograd gives a leaf its gradient.
sets_gradient: ["aten::@(detach|clone|copy_|add_|add)"]

# These take a tensor, but only for its shape and dtype.
factory: ["aten::*_like", "aten::new_*", "aten::_new_zeros_with_same_feature_meta"]

# Their values are whatever the memory held.
uninitialised: ["aten::*empty*"]

# Arguments that are written although the schema says they are only read.
hidden_writes:
  "aten::*batch_norm*": [running_mean, running_var]
  "aten::instance_norm": [running_mean, running_var]
  "aten::mkldnn_rnn_layer_backward": [workspace]
  "aten::@(_cudnn_rnn_backward|miopen_rnn_backward)": [reserve]
  "npu::npu_apply_adam_w": [max_grad_norm]

# Arguments that are read although the schema says they are only written.
hidden_reads:
  "npu::npu_apply_adam?(_w)": [var, m, v]

# A stranger's dump must not call these: they open files, or trust their arguments to lie within some memory.
unsafe: ["aten::@(from_file|*unsafe*|_reshape_alias*|set?(_|_data)|*resize*|_sparse_*|_nested_*|_test_*)"]

# These touch only the rows of a table that their indices name, along `dim` if they have one: [table, indices].
lookups:
  "aten::@(embedding|_embedding_bag?(_forward_only))": [weight, indices]
  "aten::@(gather|index_select|index_@(copy|add|fill|reduce)_|scatter_?(add_|reduce_))": [self, index]
  "aten::@(index|index_put_|_index_put_impl_)": [self, indices]

# The arguments that hold a dropout rate.
dropout_rate:
  "aten::*dropout?(_)": [p]
  "aten::*attention*": [dropout_p]
  "aten::@(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn*|miopen_rnn*)": [dropout]

# On an accelerator these keep their dropout generator in a library's buffer, where it cannot be rewound.
private_dropout: ["aten::@(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn*|miopen_rnn*)"]

# Tensors that a kernel reads in one dtype, whatever the others have. A second run gets them as they are.
fixed:
  "aten::_fused_@(adam|adamw|sgd|adagrad)?(_)": [state_steps, grad_scale, found_inf, lr]

# Codes that may be stored in a floating dtype. A second run gets their bytes.
packed:
  "bitsandbytes::dequantize_4bit": [A]
  "bitsandbytes::gem[mv]_4bit": [B]

# An accelerator asserts that these lie from 0 to 1, and a failed assertion ends the program. So they are clamped.
probabilities:
  "aten::binary_cross_entropy": [self, target]
  "aten::?(nan)quantile": [q]

# Without a value, it is the epsilon of float32 for all dtypes but float64.
default_eps:
  "aten::?(_fused_)rms_norm": [eps]

# These take the layout of some memory from their forward call, and would misread wider tensors. Only a reference widens them.
never_wide: ["aten::@(*attention_backward|*overrideable_backward|*rnn_backward)"]

# An accelerator may add atomically in these, or in their backward, so that the last bits vary.
atomics:
  - "aten::*@(embedding|index|scatter|gather|put|take|cumsum|repeat_interleave|bincount|histc|conv|attention)*"
  - "aten::*@(pool|sample|reflection_pad|replication_pad|ctc_loss|nll_loss2d|cross_entropy_loss)*"
  - "@(npu|flash_attn|flash_attn_3|torch_attn)::*@(attention|attn|norm)*"

# Where TF32 may stand in for float32. Each kind has its own switch.
matrix_products: ["aten::@(*mm?(_)|_addmm_activation|?(linalg_)matmul|?(bi)linear|einsum|tensordot|linalg_multi_dot|scaled_dot_product_attention)"]
convolutions: ["aten::@(conv?d|conv_t*|*convolution*)"]
recurrent: ["aten::@(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn*)"]


# Libraries obey no request for one call in these, so a wider run takes them apart; see intercept/tf32.h.
adds_bias: ["aten::addmm"]
splits_operands: ["aten::convolution?(_backward)"]
fuses_activation: ["aten::_addmm_activation"]

# ---- For the shadow ----

# They compute in the dtype of their first operand, beside which weights or statistics may be float32.
first_operand_decides: ["@(aten|npu)::*@(_norm|attention)*"]

# (input, p, train) -> (output, mask). The twin takes the program's mask: an accelerator would draw another.
returns_mask: ["aten::native_dropout"]

# The signs of these vectors are arbitrary, so the twin takes the program's.
eigenvectors: ["aten::_linalg_eigh"]
singular_vectors: ["aten::_linalg_svd"]

# In complex numbers, their vectors have arbitrary phases, and their values may come in any order.
arbitrary_phase: ["aten::?(_)linalg_@(eig*|svd*)"]

# A loss scaler's calls: (gradients, found_inf, inverse scale) looks for an overflow, and the other ends its step.
scaler_checks: ["aten::_amp_foreach_non_finite_check_and_unscale_"]
scaler_updates: ["aten::_amp_update_scale_"]

# Kernels that refuse some dtypes in words of their own.
few_dtypes: ["aten::*@(mkldnn|cudnn|miopen|attention|_scaled_mm|_grouped_mm|pack_mm|_fused_rms_norm|_fft_)*"]

# Factories whose values are computed, and so rounded.
computed_factory: ["aten::@(arange|linspace|logspace|full|full_like|new_full|scalar_tensor)"]

# How a value leaves for the program. tolist(), numpy() and printing all resolve the conjugate bit first.
reads: ["aten::@(item|_local_scalar_dense|is_nonzero|resolve_conj)"]

# Each result depends only on the items at its own position in the lists.
listwise: ["aten::_foreach_*", "aten::_fused_@(adam|adamw|sgd|adagrad)?(_)"]

# They work value by value, although torch does not tag them so.
also_pointwise: ["aten::_foreach_!(norm|max|powsum|mm)", "aten::@(_fused_@(adam|adamw|sgd|adagrad)?(_)|_to_copy|copy_|zero_)"]

# ([bias,] left, right) -> a matrix. They can be computed block by block.
plain_products: ["aten::@(mm|addmm)"]

# The results after the first are statistics for backward. A mean of centred data is all noise, and harmless.
first_result_only:
  - "aten::*@(layer_norm|group_norm|rms_norm|_weight_norm_interface|loss_forward|loss2d_forward|ctc_loss|embedding_bag|log_sigmoid_forward)"
  - "aten::*batch_norm?(_legit*|_with_update|_no_update)"
  - "aten::@(_scaled_dot_product_*attention?(_for_cpu|_overrideable)|_*_attention_forward)"
  - "npu::@(npu_rms_norm|npu_group_norm_silu|?pu_fusion_attention)"
  - "flash_attn?(_3)::*_forward"
  - "@(torch_attn::_varlen_attn?(_out)|aten::*_attention_forward_no_dropout_inplace)"

# How autograd keeps what an operator in place is about to overwrite.
saves_copy: ["aten::clone"]

# In backward these choose a derivative by the side of a kink, on which their last operand lies.
branches:
  - "aten::@(threshold|leaky_relu|elu|hardtanh|hardsigmoid|hardswish|hardshrink|softshrink|rrelu_with_noise|_prelu_kernel)_backward"
  - "aten::@(sgn|sign)"

# (input, k, dim) -> (values, indices). Where the twin picks the same ones, it takes the program's order.
ranks: ["aten::topk"]

# They pick positions by comparing values with each other.
picks_by_value: ["aten::@(argmax|argmin|max|min|topk|sort|kthvalue)"]

# With the sums and comparisons, these are where a constant guards against small or large values.
extremes: ["aten::@(maximum|minimum|fmax|fmin)"]
clamps: ["aten::@(clamp|clip)?(_min|_max)?(_)"]

# A uniform number in 16 bits has few values, which shows when it is compared with a chance.
uniforms: ["aten::rand?(_like)"]
compares: ["aten::@(lt|le|gt|ge)"]
compares_below: ["aten::@(lt|le)"]

# They draw positions in their first argument.
samples: ["aten::multinomial"]

# Operators that pack or count by their integer inputs. One flipped choice would shift all that follows it, so their
# twins take the program's choices. Of the index operators, only a mask packs.
packs: ["aten::@(nonzero*|masked_select|masked_scatter|*unique*|bincount|histc|repeat_interleave|sort|cumsum)?(_)"]
packs_by_mask: ["aten::@(index|?(_)index_put*)"]

# Operators that keep a zero a zero.
scales: ["aten::?(_foreach_)@(mul|div|neg|abs|sqrt|pow|_to_copy|copy|clone|cat|stack|gather|index|index_select)?(_)"]

# Switches that make sense only for a narrow input.
off_when_wide:
  "aten::_?(log_)softmax": [half_to_float]

# Operators that ignore the old values of what they write.
overwrites: ["aten::?(_foreach_)@(copy_|fill_|zero_)"]

# Operators that move their first argument by a step.
updates:
  - "aten::?(_foreach_)@(add|sub|addcmul|addcdiv|lerp|mul)?(_)"
  - "aten::@(index_add|scatter_add|addmm|addr|_fused_adam|_fused_adamw|_fused_sgd|_fused_adagrad)?(_)"
  - "npu::npu_apply_adam?(_w)"

# (start, end, weight)
interpolates: ["aten::?(_foreach_)lerp?(_)"]

# Families that decide a finding's kind.
casts: ["aten::@(to|type_as|_to_copy)"]
adds: ["aten::?(_foreach_)@(add|sub|rsub|addcmul|addcdiv|lerp)?(_)"]
merges: ["aten::?(_foreach_)@(cat|stack|where|copy|clone|index_put|_index_put_impl|index_copy|scatter|*slice_backward|select_backward|constant_pad_nd)?(_)"]
sums: ["aten::@(sum|nansum|mean|dot|vdot|trace)"]
means: ["aten::mean"]
products: ["aten::@(*mm?(_v2)|*mv|*convolution*|*dist*|*cross|*_norm_backward|*softmax_backward_data|var*|std*)"]
sums_in_float32: ["aten::@(*mm|*mv|*convolution*|*_norm_backward)"]
accumulates: ["aten::@(embedding*|_embedding_bag*|index_add|?(_)index_put*|scatter_add|scatter_reduce|index_reduce|cumsum|*sample*backward|*pool*|bincount|hist*)?(_)"]
solvers: ["aten::?(_)?(linalg_)@(svd*|eig*|lstsq|solve*|inv*|pinv*|cholesky*|lu*|qr|det|slogdet|logdet|triangular_solve|ldl*|matrix_exp)"]

# How a program measures the size of a difference.
magnitudes: ["aten::@(abs|norm|linalg_vector_norm|dist|allclose|isclose)?(_)"]
absolutes: ["aten::abs?(_)"]

# Operators with steps in their graph: input noise says nothing about them.
discontinuous:
  - "aten::?(_foreach_)@(floor*|ceil|round|trunc|frac*|sign|sgn|remainder|fmod|div|heaviside|hist*|*unique*|mode|threshold*|hardshrink|angle|atan2|frexp|*quantize*)?(_)"

# A hand-written backward for these is a surrogate: their slope is zero.
rounds: ["aten::@(floor*|ceil|round|trunc|sign|sgn|heaviside|*quantize*)?(_)"]

# For Note [Twins pass through quantisation]: where a scale comes from, and how it is applied.
ranges: ["aten::@(max|min|amax|amin|aminmax)"]
multiplies: ["aten::@(mul|div)?(_)"]
divides: ["aten::div?(_)"]
negates_first: ["aten::rsub"]
negates_second: ["aten::sub?(_)"]
rounds_to_nearest: ["aten::round?(_)"]
rounds_one_way: ["aten::@(floor|ceil|trunc)?(_)"]
# These compute the same from integers as from floats, so they can take the floating twins of quantised integers.
takes_levels:
  - "aten::@(add|sub|rsub|mul|div|neg|clamp?(_min|_max)|copy|index_put)?(_)"
  - "aten::@(_to_copy|clone|cat|stack|index|index_select|embedding|gather|constant_pad_nd|sum|mm|bmm|_int_mm|_weight_int8pack_mm)"
# They scale, round, clamp and rescale their first argument, by `scale`, `zero_point`, `quant_min` and `quant_max`.
fake_quantizes: ["aten::@(*fake_quantize_per_*_affine_cachemask*|_fused_moving_avg_obs_fq_helper)"]

# Operators whose backward is, by design, not the derivative of their forward.
surrogate_gradient: ["aten::@(*embedding*|*fake_quant*|*ctc_loss*|*eigh|*eigvalsh|*cholesky*|*pinv*|*lstsq|*ldl*|linalg_cond|*svd*|*sqrth)"]

# ---- For catch_nan ----

# An infinity from these is more likely a division by zero than an overflow.
poles: ["aten::?(_foreach_)@(div|addcdiv|reciprocal|rsqrt|log?(2|10|1p|it)|atanh)?(_)"]
# Their targets belong to the batch.
losses: ["aten::*@(_loss|cross_entropy|kl_div)*"]

# ---- See Note [Opaque calls], whose operators get these by their sort ----

opaque: []
compiled_result: []
makes_loss: []
saved_result: []
