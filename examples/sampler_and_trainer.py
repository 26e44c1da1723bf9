"""A sampler with a cache and a trainer, in two processes. Do they give the tokens the same log-probabilities?

    freebench run --trace --out sampler examples/sampler_and_trainer.py sample
    freebench run --trace --out trainer examples/sampler_and_trainer.py score
    freebench same sampler trainer

Give the trainer `--temperature 1`, or the sampler `--shift 1`, to see a bug.
"""

import argparse
import json
import pathlib

import freebench
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("role", choices=["sample", "score"])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--temperature", type=float, default=0.9)
parser.add_argument("--shift", type=int, default=0, help="added to the positions of the new tokens")
given = parser.parse_args()
model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).eval()
prompts, rollout = torch.tensor([[40, 58, 23, 11, 30], [32, 49, 77, 13, 25]]), pathlib.Path("rollout.json")


def log_probabilities(logits):
    return (logits.float() / given.temperature).log_softmax(-1)


if given.role == "sample":
    torch.manual_seed(0)
    tokens, chosen = prompts, []
    with torch.no_grad():
        output = model(prompts, use_cache=True)
        for _ in range(12):
            choices = log_probabilities(output.logits[:, -1])
            token = torch.multinomial(choices.exp(), 1)
            chosen.append(choices.gather(1, token))
            position = torch.full_like(token, tokens.shape[1] + given.shift)
            tokens = torch.cat([tokens, token], 1)
            output = model(token, past_key_values=output.past_key_values, position_ids=position)
    freebench.keep("logprobs", torch.cat(chosen, 1))
    rollout.write_text(json.dumps(tokens.tolist()))
else:
    tokens, start = torch.tensor(json.loads(rollout.read_text())), prompts.shape[1]
    choices = log_probabilities(model(tokens).logits[:, start - 1 : -1])
    freebench.keep("logprobs", choices.gather(2, tokens[:, start:, None]))
