"""Real architectures, tiny and with random weights. `MODELS[name]()` gives a float32 model, a batch and
`loss(model, batch)`.

The caller seeds torch first, and casts the batch's floating tensors with the weights. No forward pass is random.
"""

import diffusers
import peft
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

hf.logging.set_verbosity_error()
diffusers.logging.set_verbosity_error()

VOCAB = 256
ENCODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = dict(
    ENCODER, num_key_value_heads=2, head_dim=16, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False
)
T5 = {
    "vocab_size": VOCAB,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 128,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
    "use_cache": False,
}


def tokens(length=32):
    return torch.randint(3, VOCAB, (2, length))


def own_loss(model, batch):
    return model(**batch).loss


def pretrainable(kind, **options):
    """A transformers model, with every dropout of its config at zero."""
    config = kind.config_class(**options)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and any(word in key for word in ("drop", "jitter", "mask_time_prob")):
            setattr(config, key, 0.0)
    return kind(config)


def text(kind, base, adapt=lambda model: model, **options):
    ids = tokens()
    return adapt(pretrainable(kind, **base | options)), {"input_ids": ids, "labels": ids}, own_loss


def padded_text(kind, base, **options):
    model, batch, loss = text(kind, base, **options)
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    return model, batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}, loss


def speech(kind, key, shape, **options):
    return pretrainable(kind, **options), {key: torch.randn(shape), "labels": tokens(6)}, own_loss


def images(name, size=32, count=8, **options):
    batch = {"x": torch.randn(count, 3, size, size), "y": torch.randint(10, (count,))}
    return (
        timm.create_model(name, num_classes=10, **options),
        batch,
        lambda m, b: F.cross_entropy(m(b["x"]).float(), b["y"]),
    )


def denoiser(model, shape, fixed, **batch):
    """The inputs in `fixed` keep their dtype, as timesteps do in training scripts."""

    def loss(model, batch):
        inputs = {key: x for key, x in batch.items() if key not in ("x", "noise")}
        return F.mse_loss(model(batch["x"], **inputs, **fixed).sample.float(), batch["noise"].float())

    return model, dict(batch, x=torch.randn(shape), noise=torch.randn(shape)), loss


def sequence(body, width=64):
    """A torch.nn body between an embedding and a head, predicting the next token."""

    def loss(model, batch):
        hidden = model["body"](model["embed"](batch["ids"][:, :-1]))
        logits = model["head"](hidden[0] if isinstance(hidden, tuple) else hidden)
        return F.cross_entropy(logits.float().flatten(0, 1), batch["ids"][:, 1:].flatten())

    return (
        nn.ModuleDict({"embed": nn.Embedding(VOCAB, width), "body": body, "head": nn.Linear(width, VOCAB)}),
        {"ids": tokens(33)},
        loss,
    )


def lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


def outliers(model):
    """As in pretrained T5s, one channel of the residual stream grows beyond float16's range."""
    with torch.no_grad():
        model.encoder.block[-1].layer[-1].DenseReluDense.wo.weight.mul_(3e4)
    return model


def vgg():
    blocks = [
        layer
        for i, o in ((3, 16), (16, 32), (32, 32))
        for layer in (nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    batch = {"x": torch.randn(8, 3, 32, 32), "y": torch.randint(10, (8,))}
    return (
        nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 10)),
        batch,
        lambda m, b: F.cross_entropy(m(b["x"]).float(), b["y"]),
    )


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=4, attention_head_dim=16, in_channels=4, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0
    return denoiser(model, (2, 4, 8, 8), {"timestep": torch.tensor([37, 811]), "class_labels": torch.tensor([1, 7])})


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    fixed = {"timestep": torch.tensor([0.637, 0.911]), "img_ids": grid, "txt_ids": torch.zeros(8, 3)}
    return denoiser(
        model, (2, 16, 16), fixed, encoder_hidden_states=torch.randn(2, 8, 32), pooled_projections=torch.randn(2, 32)
    )


MODELS = {
    "llama": lambda: text(hf.LlamaForCausalLM, DECODER),
    "llama_deep": lambda: text(hf.LlamaForCausalLM, DECODER, num_hidden_layers=12, initializer_range=0.2),
    "llama_lora": lambda: text(hf.LlamaForCausalLM, DECODER, lora),
    "gpt2": lambda: text(
        hf.GPT2LMHeadModel,
        {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 32, "use_cache": False},
    ),
    "gemma2": lambda: text(hf.Gemma2ForCausalLM, DECODER, sliding_window=8, attn_implementation="eager"),
    "bert": lambda: padded_text(hf.BertForMaskedLM, ENCODER),
    "t5": lambda: text(hf.T5ForConditionalGeneration, T5),
    "t5_outliers": lambda: text(hf.T5ForConditionalGeneration, T5, outliers, feed_forward_proj="gated-gelu"),
    "mixtral": lambda: text(
        hf.MixtralForCausalLM, DECODER, num_local_experts=8, initializer_range=0.1, experts_implementation="eager"
    ),
    "qwen3_moe": lambda: text(
        hf.Qwen3MoeForCausalLM,
        DECODER,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        experts_implementation="grouped_mm",
    ),
    "mamba": lambda: text(
        hf.MambaForCausalLM,
        {"vocab_size": VOCAB, "hidden_size": 64, "state_size": 8, "num_hidden_layers": 2, "use_cache": False},
    ),
    "whisper": lambda: speech(
        hf.WhisperForConditionalGeneration,
        "input_features",
        (2, 16, 64),
        vocab_size=VOCAB,
        num_mel_bins=16,
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        max_source_positions=32,
        max_target_positions=16,
        pad_token_id=0,
        decoder_start_token_id=1,
        use_cache=False,
    ),
    "wav2vec2": lambda: speech(
        hf.Wav2Vec2ForCTC,
        "input_values",
        (2, 800),
        **ENCODER,
        conv_dim=(32, 32, 32),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        ctc_loss_reduction="mean",
    ),
    "vit": lambda: images("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=64, depth=2, num_heads=4),
    "swin": lambda: images(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=32,
        depths=(2, 2),
        num_heads=(2, 4),
        window_size=4,
        drop_path_rate=0.0,
    ),
    "convnext": lambda: images("convnext_atto", depths=(1, 1, 2, 1), dims=(16, 32, 48, 64)),
    "resnet": lambda: images("resnet18", 64, channels=(16, 32, 48, 64)),
    "mobilenetv3": lambda: images("mobilenetv3_small_050", 64),
    "efficientnet": lambda: images("test_efficientnet"),
    "vgg": vgg,
    "unet": lambda: denoiser(
        diffusers.UNet2DModel(
            sample_size=16,
            block_out_channels=(16, 32),
            layers_per_block=1,
            norm_num_groups=8,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        (2, 3, 16, 16),
        {"timestep": torch.tensor([37, 811])},
    ),
    "dit": dit,
    "flux": flux,
    "lstm": lambda: sequence(nn.LSTM(64, 64, 2, batch_first=True)),
    "nn_encoder": lambda: sequence(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True), 2)
    ),
}
