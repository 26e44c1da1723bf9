"""The ready checks for causal models, against plain float64 runs."""

import copy

import freebench
import pytest
import torch
import transformers
from freebench._cli import main

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4),
    "lfm2": lambda: transformers.Lfm2Config(**SIZES, **HEADS, layer_types=["conv", "full_attention"]),
}


def made(name, dtype=torch.bfloat16):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype)


@torch.no_grad()
def packing_matters(model, ids):
    wide = copy.deepcopy(model).double().eval()
    packed = wide(ids.repeat(1, 2), position_ids=torch.arange(8).repeat(1, 2), use_cache=False).logits[:, 8:]
    return not torch.allclose(packed, wide(ids).logits, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", CONFIGS)
def test_only_a_convolution_across_packed_documents_fails_and_the_model_is_left_alone(name):
    model, ids = made(name).train(), torch.randint(64, [1, 8])
    model.lm_head.weight.grad = gradient = torch.ones_like(model.lm_head.weight)
    results = freebench.invariances(model, ids)
    leaks = name != "mixtral" and packing_matters(model, ids)  # its grouped product has no float64
    assert [check for check, each in results.items() if not each.holds] == ["packing"] * leaks
    assert [each.api for each in results["packing"].findings] == ["aten.conv1d.0.forward"] * leaks
    assert (model.training, model.is_gradient_checkpointing) == (True, False)
    assert model.lm_head.weight.grad is gradient
    assert gradient.eq(1).all()


def test_another_eps_in_one_layers_decoding_is_found_in_that_layer():
    model = made("llama")
    norm = model.model.layers[1].input_layernorm
    norm.register_forward_pre_hook(
        lambda _, given: setattr(norm, "variance_epsilon", 1.2e-6 if given[0].shape[1] == 1 else 1e-6)
    )
    (result,) = freebench.invariances(model, checks=["cache"]).values()
    assert [each.module for each in result.findings] == ["model.layers.1.input_layernorm"]
    assert result.wide_distance < result.distance / 10


def test_the_command(capsys):
    made("lfm2").save_pretrained("model")
    main(["invariances", "model", "--checks", "Cache, left-padding", "--dtype", "float32"])
    assert "2 of 2 checks hold" in capsys.readouterr().err
    for arguments, code in ((["--checks", "packing"], 3), (["--checks", "cash"], 2), (["--tokens", "2"], 2)):
        with pytest.raises(SystemExit, match=str(code)):
            main(["invariances", "model", *arguments])


def test_a_check_that_the_model_cannot_run_says_so():
    model = made("llama")
    model.register_forward_hook(lambda _module, _given, output: type(output)(logits=output.logits))
    (result,) = freebench.invariances(model, checks=["cache"]).values()
    assert (result.verdict, result.holds, result.remarks) == (
        "not run",
        False,
        ("ValueError: the model returns no cache",),
    )
