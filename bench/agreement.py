"""Records one seeded step under msprobe and under freebench.compat, from one config, and compares the two dumps."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import peer
import torch


def one_step(debugger: object) -> None:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 50))
    tokens = torch.randint(50, (12,))
    debugger.start(model)
    logits = model(tokens)
    if json.loads(Path("config.json").read_text())["level"] == "debug":
        debugger.save({"logits": logits, "rate": 0.1}, "head")
    nn.functional.cross_entropy(logits * 2, tokens).backward()
    debugger.stop()
    debugger.step()


def compare(config: dict[str, object], msprobe: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for side in ("freebench", "msprobe"):
            command = [sys.executable, Path(__file__).resolve(), "--msprobe", msprobe, "--side", side]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            Path(folder, "dump").rename(Path(folder, f"of-{side}"))
        subprocess.run(
            [sys.executable, "-m", "freebench", "compare", "of-freebench", "of-msprobe"], cwd=folder, check=True
        )
        with Path(folder, "freebench-comparison/comparison.csv").open(encoding="utf-8-sig") as stream:
            rows = list(csv.DictReader(stream))
    worst = max(float(row["error"]) for row in rows if row["error"])
    alone = Counter(row["call A"] or row["call B"] for row in rows if row["result"].startswith("only"))
    print(f"{config['task']} at {config['level']}: the largest error is {worst:.2g}; unpaired: {dict(alone)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, help="with the dump_path ./dump (default: three of its own)")
    parser.add_argument(
        "--msprobe", type=Path, required=True, help="the folder in which mindstudio-probe 8 is installed"
    )
    parser.add_argument("--side", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.side == "msprobe":
        one_step(peer.debugger(chosen.msprobe, Path("config.json").absolute()))
    elif chosen.side:
        from freebench.compat import PrecisionDebugger

        one_step(PrecisionDebugger("config.json"))
    else:
        tasks = (("statistics", "mix"), ("tensor", "mix"), ("statistics", "debug"))
        own = [{"task": task, "level": level, "dump_path": "./dump", task: {}} for task, level in tasks]
        for config in [json.loads(file.read_text()) for file in chosen.configs] or own:
            compare(config, str(chosen.msprobe.resolve()))


if __name__ == "__main__":
    main()
