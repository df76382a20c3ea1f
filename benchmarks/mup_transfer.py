"""Does the best learning rate stay where it is as a transformer widens, with muP and without? On the demo corpus."""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import megatron_lite as ml
from megatron_lite import training
from megatron_lite.launch.alone import as_only_rank

BASE, HEAD_SIZE = 64, 32
KEYS = {
    "num_layers": 2,
    "head_size": HEAD_SIZE,
    "pos_emb": "rotary",
    "seq_length": 64,
    "train_micro_batch_size_per_gpu": 8,
    "lr_decay_style": "linear",
    "warmup": 0.2,
    "split": "90,5,5",
    "eval_iters": 16,
    "eval_interval": "100%",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[BASE, 256])
    parser.add_argument("--rates", type=float, nargs="+", default=[2.5e-4 * 2**power for power in range(6)])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    logging.getLogger("megatron_lite").setLevel(logging.ERROR)
    print("| Width | muP | " + " | ".join(f"{rate:g}" for rate in options.rates) + " |")
    print("|---" * (2 + len(options.rates)) + "|")
    for width in options.widths:
        for use_mup in (True,) if width == BASE else (True, False):
            losses = [validation_loss(width, use_mup, rate, options.steps) for rate in options.rates]
            cells = (f"**{loss:.3f}**" if loss == min(losses) else f"{loss:.3f}" for loss in losses)
            label = "either" if width == BASE else "on" if use_mup else "off"
            print(f"| {width} | {label} | {' | '.join(cells)} |", flush=True)


def validation_loss(width: int, use_mup: bool, rate: float, steps: int) -> float:
    keys = KEYS | {"hidden_size": width, "num_attention_heads": width // HEAD_SIZE, "train_iters": steps}
    keys |= {"use_mup": use_mup, "mup_base_hidden_size": BASE}
    keys["optimizer"] = {"type": "Adam", "params": {"lr": rate, "betas": [0.9, 0.95]}}
    with tempfile.TemporaryDirectory() as folder:
        args = ml.load_config([], keys | {"log_dir": folder})
        with as_only_rank(args) as device:
            training.train(args, device)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return next(line["validation/lm_loss"] for line in lines if "validation/lm_loss" in line)


if __name__ == "__main__":
    main()
