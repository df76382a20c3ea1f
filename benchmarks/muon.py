"""Muon against AdamW on the demo corpus at equal tokens, each at its best learning rate.

    python -m benchmarks.muon [--set KEY=VALUE ...]

The rate doubles and halves from the demo's own, until the best has a worse one on each side.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.adaptation import train_here
from megatron_lite.config import load_config
from megatron_lite.config.loading import parse_override
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics

KEYS = {"extends": "demo", "eval_at_start": False, "eval_interval": "100%", "eval_iters": 32, "split": "95,5,0"}


def train(optimizer: str, rate: float, keys: dict[str, Any]) -> float:
    """Prints a row of the table, and returns the final validation loss."""
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        own = {"optimizer": {"type": optimizer, "params": {"lr": rate}}, "min_lr": rate / 20, "log_dir": folder}
        (config := Path(folder, "run.yml")).write_text(yaml.safe_dump(KEYS | own | keys))
        train_here(config)
        last = {name: value for line in read_metrics(Path(folder, METRICS_FILE)) for name, value in line.items()}
    loss, seconds = last["validation/lm_loss"], time.process_time() - began
    print(f"| {optimizer} | {rate:g} | {last['train/tokens']:,} | {loss:.3f} | {seconds:.0f} |", flush=True)
    return float(loss)


def tune(optimizer: str, first_rate: float, keys: dict[str, Any]) -> tuple[float, float]:
    losses, best = {first_rate: train(optimizer, first_rate, keys)}, first_rate
    while untried := [rate for rate in (2 * best, best / 2) if rate not in losses]:
        losses[untried[0]] = train(optimizer, untried[0], keys)
        best = min(losses, key=losses.__getitem__)
    return best, losses[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    keys = dict(map(parse_override, parser.parse_args().overrides))
    first_rate = load_config("demo").optimization.choice.params.lr
    print("| Optimizer | Peak rate | Tokens | Validation loss | CPU seconds |\n|---|---|---|---|---|")
    best = {optimizer: tune(optimizer, first_rate, keys) for optimizer in ("AdamW", "Muon")}
    print("\n" + "; ".join(f"{name}: {loss:.3f} at {rate:g}" for name, (rate, loss) in best.items()))


if __name__ == "__main__":
    main()
