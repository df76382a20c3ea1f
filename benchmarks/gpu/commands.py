"""The jobs that run a real command, as a user would."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu.job import wait_for_turn


def verify(model: str, keys: dict[str, Any]) -> dict[str, Any]:
    keys = keys | {"save": Path(tempfile.mkdtemp(), "save")}  # its scratch folder goes beside that
    done = _python("-m", "megatron_lite", "verify", model, "--steps=3", "--json", keys=keys)
    if not done.stdout.strip():
        return {"problem": f"verify ended with code {done.returncode} and no verdict"}
    verdict = json.loads(done.stdout)
    disagreement = "the runs disagree" + f", first in {verdict.get('first_layer')}" * bool(verdict.get("first_layer"))
    return verdict | {"problem": None if verdict["agrees"] and not done.returncode else disagreement}


def train(model: str, keys: dict[str, Any], steps: int) -> dict[str, Any]:
    wait_for_turn()
    folder = Path(tempfile.mkdtemp())
    done = _python(
        "deepy.py", "train.py", f"configs/{model}.yml", keys=keys | {"train_iters": steps, "log_dir": folder}
    )
    if done.returncode:
        return {"problem": f"training ended with code {done.returncode}"}
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    summary = json.loads((folder / "run.json").read_text())["summary"]
    return judge_training([line for line in lines if "train/lm_loss" in line], summary, steps)


def judge_training(lines: list[dict[str, Any]], summary: dict[str, str], steps: int) -> dict[str, Any]:
    losses, later = [line["train/lm_loss"] for line in lines], lines[len(lines) // 3 :]
    problem = None
    if len(losses) != steps or None in losses:
        problem = f"{sum(loss is not None for loss in losses)} of {steps} steps have a finite loss"
    elif not max(losses[-3:]) < min(losses[:3]):
        problem = "the loss did not fall"
    elif unfused := re.findall(r"(selective_scan|causal_conv|mamba_inner): reference", summary["kernels"]):
        problem = f"{', '.join(unfused)} ran on the reference"
    utilization = [line[name] for line in later if (name := "runtime/model_flops_utilization") in line]
    return {
        "losses": losses,
        "tokens_per_second": statistics.median(line["runtime/tokens_per_sec"] for line in later),
        "mfu": statistics.median(utilization) if utilization else None,
        "peak_memory_bytes": lines[-1]["runtime/peak_memory_bytes"],
        "summary": summary,
        "problem": problem,
    }


def _python(*arguments: str, keys: dict[str, Any]) -> subprocess.CompletedProcess[str]:
    flags = [f"--set={key}={json.dumps(value, default=str)}" for key, value in keys.items()]
    print("python", *arguments, "--nproc=1", *flags)
    command = [sys.executable, *arguments, "--nproc=1", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    return done
