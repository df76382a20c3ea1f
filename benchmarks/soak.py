"""Kill a 2-rank run with SIGKILL at random moments, start it again each time, and compare it with an unbroken run.

    python benchmarks/soak.py [--kills 50] [--seed 0] [--folder DIR]

The kills take turns between a step, a save and start-up, and hit the launcher, one rank or everything. The exit code
is 1 unless both runs logged the same values, each step once, and ended with the same weights and optimizer state.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from megatron_lite.checkpoint import Checkpoint

STEPS_PER_KILL = 8
LAST_STEPS = 40  # free of kills, so that the last kill cannot come too late
PATIENCE_SECONDS = 600

CONFIG = {
    "num_layers": 2,
    "attention_config": ["mamba", "global"],
    "hidden_size": 32,
    "num_attention_heads": 2,
    "seq_length": 16,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "tokenizer_type": "CharLevelTokenizer",
    "split": "8,1,1",
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.003}},
    "zero_optimization": {"stage": 1},
    "eval_interval": 10,
    "eval_iters": 1,
    "save": "checkpoints",
    "load": "checkpoints",
    "checkpoint_factor": 3,
    "keep_last_n_checkpoints": 2,
    "log_dir": "logs",
}


class Run:
    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = folder, steps
        self.metrics = folder / "logs" / "metrics.jsonl"
        folder.mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps(CONFIG | {"train_iters": steps, "data_path": "corpus.txt"}))
        (folder / "corpus.txt").write_text("".join(f"{number} cubed is {number**3}.\n" for number in range(3000)))

    def start(self) -> None:
        command = [sys.executable, "-m", "megatron_lite", "train", "run.json", "--nproc", "2", "--set", "device=cpu"]
        self._started_at = time.time()
        with (self.folder / "output.txt").open("w") as output:
            self._launcher = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)

    def wait_until(self, condition: Callable[[], object]) -> float:
        """Returns the seconds since this attempt started."""
        while not condition():
            if self._launcher.poll() is not None or time.time() - self._started_at > PATIENCE_SECONDS:
                self._give_up("the run did not get as far as it should")
            time.sleep(0.003)
        return time.time() - self._started_at

    def finish(self) -> None:
        if self._launcher.wait(PATIENCE_SECONDS):
            self._give_up("the run failed")

    def step(self) -> int:
        """The last step that this attempt has logged."""
        with suppress(OSError, IndexError):
            if self.metrics.stat().st_mtime > self._started_at:
                return int(json.loads(self.metrics.read_text().split("\n")[-2])["step"])
        return 0

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.global_step*.partial"))

    def ranks(self) -> list[psutil.Process]:
        return psutil.Process(self._launcher.pid).children()

    def processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self._launcher.pid)
        return [launcher, *launcher.children(recursive=True)]

    def wait_for_the_end_of(self, processes: list[psutil.Process]) -> None:
        limit = time.monotonic() + 30
        while survivors := [process for process in processes if _is_alive(process)]:
            if time.monotonic() > limit:
                self._give_up(f"30 s after the kill these still run: {survivors}")
            time.sleep(0.02)
        self._launcher.wait()

    def logged(self) -> list[dict[str, float]]:
        """All but the timings."""
        lines = map(json.loads, self.metrics.read_text().splitlines())
        return [{name: value for name, value in line.items() if not name.startswith("runtime/")} for line in lines]

    def _give_up(self, problem: str) -> None:
        self._launcher.kill()
        sys.exit(f"FAILED: {problem}. Its output:\n{(self.folder / 'output.txt').read_text()}")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def kill_once(run: Run, moment: str, step: int, start_up_seconds: float, chance: random.Random) -> list[str]:
    """Start the run and kill it at a `moment` from `step` on, or in start-up. Returns words for the counts."""
    run.start()
    if moment == "start-up":
        until = time.monotonic() + chance.uniform(0, start_up_seconds)
        run.wait_until(lambda: (time.monotonic() > until or run.step()) and run.ranks())
    else:
        run.wait_until(lambda: run.step() >= step)
    everything = run.processes()  # listing them takes longer than a save, so it comes first
    choices = {"the launcher": everything[:1], "one rank": [chance.choice(run.ranks())], "everything": everything}
    victim = chance.choice(list(choices))
    if moment == "save":  # on a fast disk a save can come and go between two looks
        run.wait_until(lambda: run.is_saving() or run.step() >= step + STEPS_PER_KILL)
    time.sleep(chance.uniform(0, 0.004 if moment == "save" else 0.04))
    for process in choices[victim]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    run.wait_for_the_end_of(everything)
    when = "in start-up" if not run.step() else "with a checkpoint half done" if run.is_saving() else "in training"
    return [f"of {victim}", when]


def kill_repeatedly(run: Run, kills: int, start_up_seconds: float, chance: random.Random) -> Counter[str]:
    counts: Counter[str] = Counter()
    for number in range(kills):
        moment = ("save", "step", "start-up", "save", "step")[number % 5]
        step = number * STEPS_PER_KILL + chance.randint(4, STEPS_PER_KILL)
        words = kill_once(run, moment, step, start_up_seconds, chance)
        counts.update(words)
        print(f"kill {number + 1}: {' '.join(words)}, at step {run.step()}", flush=True)
    return counts


def differences(unbroken: Run, broken: Run) -> list[str]:
    found = []
    if [line["step"] for line in broken.logged() if "train/lm_loss" in line] != list(range(1, broken.steps + 1)):
        found.append("metrics.jsonl does not hold each step once")
    expected, logged = unbroken.logged(), broken.logged()
    if expected != logged:
        first = next((pair for pair in zip(expected, logged, strict=False) if pair[0] != pair[1]), "their lengths")
        found.append(f"the logs differ, first in {first}")
    ours, theirs = (Checkpoint.open(run.folder / "checkpoints") for run in (broken, unbroken))
    if ours.step != broken.steps:
        found.append(f"the last checkpoint is step {ours.step}")
    tensors = [(name, kind) for name in theirs.shapes for kind in sorted(theirs.kinds_of(name))]
    return found + [f"{each} differs" for each in tensors if not torch.equal(ours.read(*each), theirs.read(*each))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep both runs here")
    arguments = parser.parse_args()
    steps = arguments.kills * STEPS_PER_KILL + LAST_STEPS
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = (Run((arguments.folder or Path(scratch)) / name, steps) for name in ("unbroken", "broken"))
        unbroken.start()
        start_up_seconds = unbroken.wait_until(unbroken.step)
        unbroken.finish()
        counts = kill_repeatedly(broken, arguments.kills, start_up_seconds, random.Random(arguments.seed))
        broken.start()
        broken.finish()
        found = differences(unbroken, broken)
    print(
        f"{arguments.kills} kills in {steps} steps: " + ", ".join(f"{counts[what]} {what}" for what in sorted(counts))
    )
    print("\n".join(f"FAILED: {each}" for each in found) or "The logs, weights and optimizer state are identical.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
