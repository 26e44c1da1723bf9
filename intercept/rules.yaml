# What an operator's schema does not say. Entries are globs over "namespace::name"; the file is built into the library.

# These communicate, whatever their schemas claim. A second run on one rank would hang the job.
collective: ["c10d::*", "*c10d_functional*::*", "_dtensor::*", "symm_mem::*"]

# These change or report a tensor's description, not its values.
bookkeeping:
  - "profiler::*"
  - "prim::*"
  - "fsdp::*"
  - "inductor::*"
  - "aten::@(set_|set_data|resize_|resize_as_|_resize_output_|requires_grad_|record_stream|rename_|_backward)"
  - "aten::@(pin_memory|_pin_memory|_lazy_clone|_cudnn_rnn_flatten_weight)"
  - "aten::_amp_*"

# Views whose schemas do not say so.
view: ["aten::@(_unsafe_view|unsafe_split*|unsafe_chunk|data|broadcast_tensors|meshgrid|atleast_?d)"]

# These take a tensor, but only for its shape and dtype.
factory: ["aten::*_like", "aten::new_*", "aten::_new_zeros_with_same_feature_meta"]

# Arguments that are written although the schema says they are only read.
hidden_writes:
  "aten::*batch_norm*": [running_mean, running_var]
  "aten::instance_norm": [running_mean, running_var]
  "aten::mkldnn_rnn_layer_backward": [workspace]
  "aten::@(_cudnn_rnn_backward|miopen_rnn_backward)": [reserve]

# The arguments that hold a dropout rate.
dropout_rate:
  "aten::*dropout?(_)": [p]
  "aten::*attention*": [dropout_p]
  "aten::@(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn*|miopen_rnn*)": [dropout]

# On an accelerator these keep their dropout generator in a library's buffer, where it cannot be rewound.
private_dropout: ["aten::@(lstm|gru|rnn_tanh|rnn_relu|_cudnn_rnn*|miopen_rnn*)"]
