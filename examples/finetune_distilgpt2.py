"""Fine-tunes pretrained distilgpt2 in bfloat16 for a few steps. It needs transformers, and downloads the model.

Run it with `freebench run examples/finetune_distilgpt2.py`.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A float has a sign, an exponent and a fraction, and every operation rounds its result to the nearest one.",
    "Subtracting two nearly equal numbers leaves only the digits in which they differ, and those may be noise.",
    "An update that is smaller than half the spacing of the weight it is added to leaves the weight unchanged.",
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for step, text in enumerate(TEXTS):
    tokens = tokenizer(text, return_tensors="pt").input_ids
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
