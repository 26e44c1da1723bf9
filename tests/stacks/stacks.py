"""A small Llama under each real training stack. Each function trains one, and returns its losses and weights."""

import functools
import os

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

STEPS = 4
RATE = 1e-2


class Coarse(torch.nn.Module):
    """The planted fault. Only its own weight's gradient shows it."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, torch.nn.Parameter(torch.zeros(64))

    def forward(self, x):
        own = x.detach().to(self.dtype)
        return self.inner(x) + (self.weight * ((own + self.offset) - self.offset)).to(x.dtype)  # culprit


def llama(dtype, is_faulty):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    if is_faulty:
        fault = model.model.layers[1].mlp = Coarse(model.model.layers[1].mlp)
        fault.dtype, fault.offset = dtype, 3 / torch.finfo(dtype).eps
    return model


def batches(count=STEPS):
    return torch.randint(256, (count, 4, 32), generator=torch.Generator().manual_seed(int(os.environ.get("RANK", 0))))


def groups_of(model):
    """With and without decay, as most programs have them."""
    weights = [each for each in model.parameters() if each.requires_grad]
    groups = [[each for each in weights if (each.dim() > 1) == decays] for decays in (True, False)]
    return [{"params": each} for each in groups if each]


def results(losses, weights):
    local = [each.to_local() if isinstance(each, DTensor) else each for each in (*losses, *weights)]
    return {"generator": torch.get_rng_state()} | {index: each.detach().clone() for index, each in enumerate(local)}


def loop(model, optimizer, watch, scale=1.0, passes=1):
    losses = []
    with watch:
        for some in batches(STEPS * passes).split(passes):
            for tokens in some:
                losses.append(model(input_ids=tokens, labels=tokens).loss)
                (losses[-1] * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
    return results(losses, model.parameters())


def one_device(model, dtype, watch, passes=1):
    optimizer = torch.optim.SGD(model.to(dtype).parameters(), 0)
    return loop(model, optimizer, watch, scale=1024 if dtype == torch.float16 else 1, passes=passes)


def one_device_autocast(model, dtype, watch):
    model.forward = torch.autocast("cpu", dtype)(model.forward)
    return loop(model, torch.optim.SGD(model.parameters(), 0), watch)


def zero(model, dtype, watch, stage, passes=1, scale_power=10):
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # gloo will do, and needs no minutes of compiling
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for a CPU on which that is quick
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": passes, "gradient_clipping": 1.0}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}}
    config["bf16" if dtype == torch.bfloat16 else "fp16"] = {"enabled": True}
    if dtype == torch.float16:
        config["fp16"] |= {"initial_scale_power": scale_power, "hysteresis": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups_of(model), RATE), config=config)
    losses = []
    with watch:
        for tokens in batches(STEPS * passes):
            losses.append(engine(input_ids=tokens, labels=tokens).loss)
            engine.backward(losses[-1])
            engine.step()
    weights = [getattr(each, "ds_tensor", each) for each in model.parameters()]
    return results(losses, weights) | {"skipped": torch.tensor(engine.skipped_steps)}


def fsdp1(model, dtype, watch):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

    policy, precision = wrap.ModuleWrapPolicy([LlamaDecoderLayer]), MixedPrecision(dtype, dtype)
    model = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, mixed_precision=precision, device_id=torch.device("cpu")
    )
    return loop(model, torch.optim.AdamW(model.parameters(), RATE), watch)


def fsdp2(model, dtype, watch, passes=1):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for each in (*model.model.layers, model):
        fully_shard(each, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return loop(model, torch.optim.AdamW(groups_of(model), RATE), watch, passes=passes)


def accelerated(model, dtype, watch):
    import accelerate

    accelerator, losses = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(groups_of(model), RATE))
    with watch:
        for tokens in batches():
            losses.append(model(input_ids=tokens, labels=tokens).loss)
            accelerator.backward(losses[-1])
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return results(losses, model.parameters())


def with_adapters(model, dtype, is_quantized=False):
    import bitsandbytes
    import peft

    model.to(dtype)
    for parent in list(model.model.modules()) if is_quantized else ():
        for name, plain in list(parent.named_children()):
            if isinstance(plain, torch.nn.Linear):
                packed = bitsandbytes.nn.Linear4bit(*plain.weight.shape[::-1], False, dtype, quant_type="nf4").to(dtype)
                packed.load_state_dict(plain.state_dict())
                setattr(parent, name, packed.to("cpu"))
    model.is_loaded_in_4bit = is_quantized
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], task_type="CAUSAL_LM")
    )
    for each in model.modules():
        if isinstance(each, Coarse):
            each.weight.requires_grad_()
    return model


def one_device_adapters(model, dtype, watch):
    model = with_adapters(model, dtype)
    return loop(model, torch.optim.SGD(groups_of(model), 0), watch)


def one_device_unpacked(model, dtype, watch):
    """A 4-bit layer's weights are no 16-bit numbers, and are rounded at each call."""
    import bitsandbytes

    model = with_adapters(model, dtype, is_quantized=True)
    for each in model.modules():
        if isinstance(each, bitsandbytes.nn.Linear4bit):
            each.weight.quant_state.dtype = torch.float32
            weight = bitsandbytes.functional.dequantize_4bit(each.weight.data, each.weight.quant_state)
            each.forward = lambda x, weight=weight: x @ weight.to(x.dtype).T
    return loop(model, torch.optim.SGD(groups_of(model), 0), watch)


def qlora(model, dtype, watch):
    import bitsandbytes

    model = with_adapters(model, dtype, is_quantized=True)
    return loop(model, bitsandbytes.optim.AdamW8bit(groups_of(model), RATE, min_8bit_size=512), watch)


def trl_with_peft(model, dtype, watch):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(256)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    settings = trl.SFTConfig(
        "trained", max_steps=STEPS, per_device_train_batch_size=4, learning_rate=RATE, use_cpu=True, bf16=True,
        report_to=[], save_strategy="no", disable_tqdm=True, logging_steps=1, train_sampling_strategy="sequential",
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"input_ids": batches().flatten(0, 1).tolist()})
    trainer = trl.SFTTrainer(with_adapters(model, dtype), settings, train_dataset=data, processing_class=tokenizer)
    with watch:
        loss = trainer.train().training_loss
    return results([torch.tensor(loss)], trainer.model.parameters())


def _stack(train, dtype=torch.bfloat16, alone=one_device, **options):
    shared = {name: options[name] for name in options.keys() & {"passes"}}
    return functools.partial(train, **options), dtype, functools.partial(alone, **shared)


ON_TWO_RANKS = {
    **{f"zero{stage} bfloat16": _stack(zero, stage=stage) for stage in (1, 2, 3)},
    **{f"zero{stage} float16": _stack(zero, torch.float16, stage=stage) for stage in (1, 2, 3)},
    "zero2 accumulating": _stack(zero, stage=2, passes=2),
    "fsdp1": _stack(fsdp1),
    "fsdp2": _stack(fsdp2),
    "fsdp2 accumulating": _stack(fsdp2, passes=2),
    "accelerate": _stack(accelerated, alone=one_device_autocast),
}
"""For each: how it trains, in which dtype, and how the same model does on one device."""

ON_ONE_RANK = {
    "qlora": _stack(qlora, alone=one_device_unpacked),
    "trl": _stack(trl_with_peft, alone=one_device_adapters),
}
