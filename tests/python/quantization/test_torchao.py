"""torchao as the subject, and as the oracle for the formats."""

import contextlib
import copy

import freebench
import pytest
import torch
import transformers
from freebench._engine import native
from helpers import assert_same_bits

pytest.importorskip("torchao")
from torchao import float8, quantization
from torchao.prototype.mx_formats import kernels, mx_tensor, nvfp4_tensor

TOKENS = torch.randint(256, (2, 32), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def to_float8(model, recipe="tensorwise", **options):
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    float8.convert_to_float8_training(model, config=config, **options)


def through(restored):
    """Each linear layer multiplies what a tensor subclass of torchao's gives back."""

    def straight(x):
        return x + (restored(x.detach().flatten(0, -2).contiguous()).view_as(x) - x).detach()

    def convert(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = lambda x, module=module: straight(x) @ straight(module.weight).T

    return convert


def mx(dtype):
    return lambda x: mx_tensor.MXTensor.to_mx(x, dtype, 32).dequantize(x.dtype)


def nvfp4(x):
    outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(x.dtype)


def mx_inference(model):
    from torchao.prototype.mx_formats.inference_workflow import MXDynamicActivationMXWeightConfig
    from torchao.quantization.quantize_.common import KernelPreference

    quantization.quantize_(
        model.bfloat16(), MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED)
    )


TRAINING = {
    "float8": to_float8,
    "float8 rowwise": lambda model: to_float8(model, "rowwise"),
    "mxfp8": through(mx(torch.float8_e4m3fn)),
    "mxfp4": through(mx(torch.float4_e2m1fn_x2)),
    "nvfp4": through(nvfp4),
}
INFERENCE = {
    "int8 weights": lambda model: quantization.quantize_(model, quantization.Int8WeightOnlyConfig()),
    "int8": lambda model: quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig()),
    "mxfp8": mx_inference,
}


def distance(got, true):
    return float((got.double() - true).norm() / true.norm())


def gradient(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def train(convert, watch, model=None):
    convert(model := model or llama())
    optimizer, gradients = torch.optim.AdamW(model.parameters(), 1e-3), []
    with watch(model) as run:
        for _ in range(3):
            gradients.append(gradient(model))
            optimizer.step()
            optimizer.zero_grad()
    return run, {**model.state_dict(), "first": gradients[0]}


@pytest.mark.parametrize("name", TRAINING)
def test_training_is_unchanged_and_quiet_and_its_error_is_stated(name):
    run, state = train(TRAINING[name], freebench.watch)
    assert_same_bits(state, train(TRAINING[name], contextlib.nullcontext)[1])
    assert (run.findings, run.coverage.failed, run.coverage.skipped.get("float8")) == ([], {}, None)
    assert run.accuracy[0].gradient_error == pytest.approx(
        distance(state["first"], gradient(llama().double())), rel=0.02
    )
    assert not run.accuracy[0].lower_bound


@torch.no_grad()
@pytest.mark.parametrize("name", INFERENCE)
def test_weights_that_are_quantised_within_the_watch_count_in_every_step(name):
    model, plain = llama(), llama()
    true = llama().double()(TOKENS).logits
    INFERENCE[name](plain)
    with freebench.watch(model) as run:
        INFERENCE[name](model)
        for _ in range(2):
            logits = model(TOKENS).logits
            run.step()
    assert torch.equal(logits, plain(TOKENS).logits)
    assert (run.findings, run.coverage.failed) == ([], {})
    assert [each.output_error for each in run.accuracy] == pytest.approx([distance(logits, true)] * 2, rel=0.05)


def test_the_layer_with_an_outlier_comes_first():
    model = llama()
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight[3] *= 1e6
        mlp.down_proj.weight[:, 3] /= 1e6
    run, _ = train(to_float8, freebench.watch, model)
    assert run.findings[0].kind == "quantization"
    assert run.findings[0].module.startswith("model.layers.1.mlp")


@pytest.mark.parametrize(
    ("name", "theirs"), [("mxfp8", mx(torch.float8_e4m3fn)), ("mxfp4", mx(torch.float4_e2m1fn_x2)), ("nvfp4", nvfp4)]
)
def test_the_block_formats_are_torchaos(name, theirs):
    x = torch.randn(128, 256) * torch.logspace(-3, 3, 128)[:, None]
    torch.testing.assert_close(native.quantized(x, name, "input"), theirs(x), rtol=1e-6, atol=0)


def test_float4_rounds_as_torchao_does_at_every_value_and_tie():
    eighths = torch.arange(-63, 64) / 8
    values = torch.cat([eighths, eighths.nextafter(eighths + 1), eighths.nextafter(eighths - 1)])
    blocks = torch.stack([values, torch.full_like(values, 4)], 1)  # whose scale is 1
    theirs = kernels.f4_unpacked_to_f32(kernels.f32_to_f4_unpacked(values))
    assert torch.equal(native.quantized(blocks, "mxfp4", "input")[:, 0], theirs)


def test_a_plan_is_torchaos_filter_and_its_emulation():
    plan = freebench.advise(llama(), {"input_ids": TOKENS}, tolerance=0.02, quiet=True).plan
    converted, emulated = llama(), llama()
    to_float8(converted, module_filter_fn=plan.module_filter)
    names = [name for name, each in converted.named_modules() if type(each).__name__ == "Float8Linear"]
    assert 0 < len(names) < 15
    assert names == [name for name, _ in plan.lowered]
    freebench.apply(emulated, plan)
    theirs = gradient(converted).double()
    assert distance(gradient(emulated), theirs) < distance(gradient(llama()), theirs) / 4

    quantization.quantize_(model := copy.deepcopy(llama()), quantization.Int8WeightOnlyConfig(), plan.module_filter)
    assert names == [name for name, each in model.named_modules() if hasattr(getattr(each, "weight", None), "qdata")]
