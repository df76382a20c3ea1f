"""Tiny configs, and ways to run them: through the real command, in this process, or several in one set of ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests import forked

ROOT = Path(__file__).resolve().parents[1]
VERBS_THAT_LOAD_TORCH = ("train", "verify", "generate", "eval", "import", "export", "swap-tokenizer")

# Clipping is active and eps is large, since Adam would otherwise hide a wrongly scaled gradient.
TINY = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "attention_config": ["mamba", "global"],
    "pos_emb": "rotary",
    "seq_length": 16,
    "padded_vocab_size": 514,  # four ranks cannot share it equally
    "tokenizer_type": "CharLevelTokenizer",
    "init_method_std": 0.1,
    "mamba_inner_func_fusion": True,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "betas": [0.9, 0.95], "eps": 1e-3}},
    "gradient_clipping": 0.25,
    "lr_decay_style": "cosine",
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "train_iters": 10,
    "eval_iters": 0,
    "split": "8,1,1",
}


def write_corpus(folder, name="corpus.jsonl", documents=200):
    """Short documents of unequal length, with enough structure to learn from."""
    path = Path(folder) / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        texts = (f"{n} times {n % 7} is {n * (n % 7)}." + " Yes." * (n % 3) for n in range(documents))
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_config(folder, name="run", **keys):
    """TINY with `keys` on top, reading a corpus in `folder` and logging to `folder/name`. None removes a key."""
    config = TINY | {"data_path": str(write_corpus(folder)), "log_dir": str(Path(folder) / name)} | keys
    plain = json.loads(json.dumps({key: value for key, value in config.items() if value is not None}, default=str))
    path = Path(folder) / f"{name}.yml"
    path.write_text(yaml.safe_dump(plain))
    return path


def command(*arguments, fresh=False, **options):
    """Run `megatron-lite ARGUMENTS`, and check its exit code. A verb that loads torch is forked unless `fresh`."""
    loads_torch = bool(arguments) and arguments[0] in VERBS_THAT_LOAD_TORCH
    return python("-m", "megatron_lite", *arguments, fresh=fresh or not loads_torch, **options)


def python(*arguments, expect=0, cwd=None, env=None, timeout=600, fresh=True):
    """Run `python ARGUMENTS`. Unless `fresh`, it is forked with the slow imports done: see `tests.forked`."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    result = subprocess.run(
        [sys.executable if fresh else forked.executable(), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment,
        timeout=timeout,
    )
    assert result.returncode == expect, f"exit code {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def train_here(folder, name="run", **keys):
    """Train as the only rank of a job inside this process, which spares the start-up. Returns the log folder."""
    import torch
    import torch.distributed as dist

    from megatron_lite.config import load_config
    from megatron_lite.training import train

    args = load_config(write_config(folder, name, **keys))
    args.check_trainable(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        before = dict(os.environ)
        os.environ.update(with_rank)
        train(args, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(before)
    return Path(args.logging.log_dir)


def on_ranks(ranks, function, *arguments):
    """Call `function`, named as "module:name", with JSON arguments on each of `ranks` new processes."""
    return python("-m", "tests.ranks", ranks, function, json.dumps(arguments, default=str), fresh=False)


def train_on_ranks(ranks, folder, runs):
    """Train each of `runs`, a dict from names to keys, one after another on the same ranks."""
    on_ranks(ranks, "tests.ranks:train_each", [write_config(folder, name, **keys) for name, keys in runs.items()])


def metric_lines(log_dir):
    return [json.loads(line) for line in (Path(log_dir) / "metrics.jsonl").read_text().splitlines()]


def series(log_dir, name="train/lm_loss"):
    return [line[name] for line in metric_lines(log_dir) if name in line]


def run_record(log_dir):
    return json.loads((Path(log_dir) / "run.json").read_text())
