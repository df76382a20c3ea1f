"""Compare the peak memory that `plan` predicts with what `train` measures, over a range of models and layouts.

    python -m benchmarks.plan_accuracy [NAME...]

It fails if a plan is off by more than 15%.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from megatron_lite.config import load_config
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.planning import make_plan

TOLERANCE = 0.15

COMMON = {
    "num_attention_heads": 4,
    "pos_emb": "rotary",
    "norm": "rmsnorm",
    "mamba_inner_func_fusion": True,
    "tokenizer_type": "CharLevelTokenizer",
    "padded_vocab_size": 512,
    "seq_length": 128,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
    "train_iters": 2,
    "eval_iters": 0,
}


def model(mixers: list[str], layers: int, width: int, micro: int, **keys: Any) -> dict[str, Any]:
    sizes = {"num_layers": layers, "hidden_size": width, "train_micro_batch_size_per_gpu": micro}
    return COMMON | sizes | {"attention_config": [[mixers, "all"]]} | keys


FULL = {"checkpoint_activations": True}
GATED = {"activation": "swiglu", "ffn_hidden_size": 384}
RUNS = {
    "attention": (1, model(["flash"], 12, 128, 96)),
    "attention, full checkpointing": (1, model(["flash"], 12, 128, 96, **FULL)),
    "attention, large vocabulary": (1, model(["flash"], 4, 768, 2, padded_vocab_size=50304, no_weight_tying=True)),
    "mamba": (1, model(["mamba"], 24, 128, 96)),
    "mamba, full checkpointing": (1, model(["mamba"], 6, 64, 1024, **FULL)),
    "mamba2": (1, model(["mamba2"], 12, 128, 64, mamba2_state_size=32)),
    "mla, selective checkpointing": (
        1,
        model(
            ["mla"], 12, 128, 96, kv_lora_rank=64, qk_rope_head_size=16, checkpoint_selectively=True, **FULL, **GATED
        ),
    ),
    "hybrid, tensor 2 with sequence parallelism": (
        2,
        model(["mamba", "flash"], 12, 128, 128, model_parallel_size=2, sequence_parallel=True),
    ),
    "attention, pipeline 2": (2, model(["flash"], 12, 128, 64, pipe_parallel_size=2, gas=2, **GATED)),
    "attention, ZeRO-1 on 2": (2, model(["flash"], 8, 1024, 1, zero_optimization={"stage": 1})),
    "hybrid, ZeRO-2 on 2": (2, model(["mamba", "flash"], 8, 1024, 1, gas=2, zero_optimization={"stage": 2})),
    "mamba, ZeRO-3 on 2, full checkpointing": (
        2,
        model(["mamba"], 12, 1024, 1, zero_optimization={"stage": 3}, **FULL),
    ),
}


def planned_and_measured(ranks: int, keys: dict[str, Any]) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "run.json")
        config.write_text(json.dumps(keys | {"log_dir": f"{folder}/logs"}))
        command = [sys.executable, "-m", "megatron_lite", "train", str(config), "--nproc", str(ranks)]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(result.stderr)
        measured = max(line["runtime/peak_memory_bytes"] for line in read_metrics(Path(folder, "logs", METRICS_FILE)))
        return make_plan(load_config(config), ranks)["peak_memory_bytes"], measured


def main() -> int:
    print("| Run | Planned, GB | Measured, GB | Error |\n|---|---|---|---|")
    errors = []
    for name, (ranks, keys) in RUNS.items():
        if len(sys.argv) == 1 or any(word in name for word in sys.argv[1:]):
            planned, measured = planned_and_measured(ranks, keys)
            errors.append(planned / measured - 1)
            print(f"| {name} | {planned / 1e9:.2f} | {measured / 1e9:.2f} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
