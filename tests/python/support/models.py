"""Small healthy models, and a training loop for them."""

import contextlib

import torch
import transformers
from torch import nn
from torch.nn import functional


class LanguageModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def batch(self, _dtype):
        return (torch.randint(200, (2, 24)),)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def llama(layers=2, hidden=32):
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
    )
    return LanguageModel(transformers.LlamaForCausalLM(config))


def gpt2():
    config = transformers.GPT2Config(vocab_size=200, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return LanguageModel(transformers.GPT2LMHeadModel(config))


class ImageClassifier(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def batch(self, dtype):
        return torch.randn(8, 3, 16, 16).to(dtype), torch.randint(10, (8,))

    def forward(self, images, labels):
        output = self.model(images)
        return functional.cross_entropy(getattr(output, "logits", output), labels)


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        y = self.second(self.first(x))
        y += x
        return y.relu_()


def resnet():
    stem = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    return ImageClassifier(nn.Sequential(*stem, ResidualBlock(8), ResidualBlock(8), *head))


def vit():
    config = transformers.ViTConfig(
        image_size=16,
        patch_size=4,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_labels=10,
    )
    return ImageClassifier(transformers.ViTForImageClassification(config))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 32)
        self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(32, 200)

    def batch(self, _dtype):
        return (torch.randint(200, (4, 25)),)

    def forward(self, tokens):
        logits = self.head(self.lstm(self.embedding(tokens[:, :-1]))[0])
        return functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, norm):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU(inplace=True))

        self.down = block(3, 8, nn.BatchNorm2d(8))
        self.middle = nn.Sequential(nn.MaxPool2d(2), block(8, 16, nn.GroupNorm(4, 16)), nn.ConvTranspose2d(16, 8, 2, 2))
        self.up = nn.Sequential(block(16, 8, nn.BatchNorm2d(8)), nn.Conv2d(8, 1, 1))

    def batch(self, dtype):
        return (torch.randn(4, 3, 16, 16).to(dtype),)

    def forward(self, images):
        skip = self.down(images)
        logits = self.up(torch.cat([skip, self.middle(skip)], 1))
        return functional.binary_cross_entropy_with_logits(logits, (images[:, :1] > 0).to(logits.dtype))


PRECISIONS = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
    "scaled float16": (torch.float32, torch.float16),
}


def train(make, precision, steps, watch=None, device="cpu", **optimizer_options):
    """Returns the run, and everything that the training leaves behind."""
    dtype, autocast = PRECISIONS[precision]
    torch.manual_seed(0)
    model, kind = make().to(device, dtype).train(), torch.device(device).type
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, **optimizer_options)
    scaler = torch.amp.GradScaler(kind, enabled=autocast == torch.float16)
    state = {}
    with watch(model) if watch else contextlib.nullcontext() as run:
        for step in range(steps):
            optimizer.zero_grad()
            batch = [each.to(device, non_blocking=True) for each in model.batch(dtype)]
            with torch.autocast(kind, autocast, enabled=autocast is not None):
                loss = model(*batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            state[f"loss {step}"] = loss.detach()
    state |= model.state_dict()
    for name, parameter in model.named_parameters():
        state[f"gradient of {name}"] = parameter.grad
        state |= {f"{key} of {name}": value for key, value in optimizer.state[parameter].items()}
    state["generator"] = torch.get_rng_state()
    if kind != "cpu":
        state["generator of the device"] = torch.get_device_module(kind).get_rng_state()
    return run, {name: each.cpu() for name, each in state.items()}
