"""Mamba's peak memory per rank and tokens/s, by tensor-parallel size, fusion and activation checkpointing.

    python -m benchmarks.layouts [--set KEY=VALUE ...]

Each row is a real `train` command. The default sizes suit a CPU; on GPUs, try --set num_layers=24 and so on.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics

SIZES = [
    "num_layers=4",
    "seq_length=512",
    "padded_vocab_size=4096",
    "train_micro_batch_size_per_gpu=1",
    "gradient_accumulation_steps=1",
    "train_iters=4",
    "eval_iters=0",
]
FUSION_KEYS = ("mamba_selective_scan_fusion", "mamba_causal_conv_fusion", "mamba_inner_func_fusion")


def measure(config: str, ranks: int, assignments: list[str]) -> tuple[float, int]:
    """The median tokens/s after the first step, and the largest rank's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"--set={each}" for each in (*assignments, f"log_dir={folder}")]
        command = [sys.executable, "-m", "megatron_lite", "train", config, f"--nproc={ranks}", *overrides]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        steps = list(read_metrics(Path(folder, METRICS_FILE)))
    speed = statistics.median(step["runtime/tokens_per_sec"] for step in steps[1:])
    return speed, steps[-1]["runtime/peak_memory_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    overrides = parser.parse_args().overrides
    print("| TP | Kernels | Checkpointing | Tokens/s | Peak GB per rank |\n|---|---|---|---|---|")
    for ranks, fused, recompute in product((1, 2), (True, False), (False, True)):
        layout = [f"model_parallel_size={ranks}", f"checkpoint_activations={recompute}"]
        speed, memory = measure(
            "mamba-160m", ranks, [*SIZES, *layout, *(f"{key}={fused}" for key in FUSION_KEYS), *overrides]
        )
        cells = [
            ranks,
            "fused" if fused else "unfused",
            "on" if recompute else "off",
            f"{speed:,.0f}",
            f"{memory / 1e9:.2f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
