"""Running a launcher as a user would, and looking at what it leaves behind."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from megatron_lite.utils.files import cache_folder

ROOT = Path(__file__).parents[2]
STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
FOR_EVER = 10**6  # steps

TINY_RUN = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "seq_length": 16,
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
    "train_iters": 5,
    "eval_iters": 0,
    "data_path": "corpus.txt",
    "tokenizer_type": "CharLevelTokenizer",
    "device": "cpu",
    "log_dir": "logs",
}
KEYS_PLUGIN = """import megatron_lite as ml
class Keys(ml.ConfigSection):
    plugin_key: int = 0
ml.register_config(Keys)
"""
SHELL_TRAP = "a b; touch pwned $(touch pwned) `touch pwned` 'c' \"d\" %h 100% \\ é"


def wait_until(condition, what, seconds=180, pause=0.1):
    limit = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < limit, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return result


def _own_cache(folder):
    """Empty but for the compiled kernels, which take each rank longer to build than the rest of a test takes."""
    (kernels := cache_folder() / "numba").mkdir(parents=True, exist_ok=True)
    if not folder.exists():
        folder.mkdir()
        (folder / "numba").symlink_to(kernels)
    return folder


class Workspace:
    """A working folder. Every process started from it carries a mark in its environment, by which it is found."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        self.process = None
        folder.mkdir(exist_ok=True)
        (folder / "corpus.txt").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(3000)))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")} | {
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "MEGATRON_LITE_CACHE": str(_own_cache(folder.parent / "cache")),
            "MEGATRON_LITE_TEST_MARK": self.mark,
        }

    def configure(self, **keys):
        (self.folder / "run.yml").write_text(json.dumps(TINY_RUN | keys))

    def plugin(self):
        """The option without which a process refuses a config that has `plugin_key`."""
        (self.folder / "keys.py").write_text(KEYS_PLUGIN)
        return "--plugin", "keys.py"

    def start(self, *command, **variables):
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env={name: value for name, value in (self.environment | variables).items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        return self.process

    def finish(self, seconds=150):
        code = self.process.wait(seconds)
        self.assert_no_process_is_left()
        return code

    def run(self, *command, **variables):
        self.start(*command, **variables)
        return self.finish()

    @property
    def output(self):
        path = self.folder / "output"
        return path.read_text() if path.exists() else ""

    def lines(self, name):
        """The whole lines of a JSONL file in the log folder."""
        path = self.folder / "logs" / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def seen_by(self, rank):
        """What the stand-in saw on this rank, in each attempt."""
        return self.lines(f"rank{rank}.jsonl")

    def outcome(self, rank):
        return json.loads((self.folder / "logs" / f"outcome{rank}.json").read_text())

    def wait_for_ranks(self, count, attempt=1):
        def have_started():
            assert self.process is None or self.process.poll() is None, self.output
            return all(len(self.seen_by(rank)) >= attempt for rank in range(count))

        wait_until(have_started, lambda: f"the ranks to start:\n{self.output}")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("MEGATRON_LITE_TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def assert_no_process_is_left(self):
        wait_until(lambda: not self.processes(), lambda: f"the end of {self.processes()}", seconds=20)

    def clean_up(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        if self.process:
            self.process.wait()
