"""Adapt Pythia-70M to German with each method of swap-tokenizer, and print held-out bits per byte.

The text is Debian's: apt-get install fortunes-de.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml

from megatron_lite import cli
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import plain_model, stored_model
from megatron_lite.config import load_config
from megatron_lite.training import train

MODEL = "EleutherAI/pythia-70m"
METHODS = ("focus", "random", "mean", "heuristic", "zipf", "heuristic --spread 0.05")
FASTTEXT = ("--dimensions", 100, "--epochs", 10)  # the defaults are meant for gigabytes of text
TRAINING = {
    "train_only_embeddings": True,
    "finetune": True,
    "seq_length": 128,
    "train_micro_batch_size_per_gpu": 8,
    # Pythia's final hidden state has a length of about 440. At 1e-4 its head overshoots in such small batches.
    "optimizer": {"type": "Adam", "params": {"lr": 3e-5, "betas": [0.9, 0.95]}},
    "warmup": 0.1,
    "weight_decay": 0.0,
    "split": "1,0,0",
    "eval_iters": 0,
    "no_save_optim": True,
    "device": "cpu",
}


def read_fortunes(folder: Path) -> list[str]:
    """Each fortune once, unwrapped, in a fixed random order."""
    files = [file for file in folder.glob("*.u8") if file.stem != "asciiart"]
    if not files:
        sys.exit(f"{folder} holds no fortunes. Run: apt-get install fortunes-de")
    texts = (text for file in files for text in file.read_text(encoding="utf-8").split("\n%\n"))
    fortunes = sorted({" ".join(text.split()) for text in texts} - {"", "%"})
    random.Random(0).shuffle(fortunes)
    return fortunes


def make(out: Path, *words: object) -> None:
    """Run a command whose last argument is its output, unless an earlier run has left that."""
    if out.exists():
        return
    with redirect_stdout(sys.stderr):
        if code := cli.main([str(word) for word in words] + [str(out)]):
            sys.exit(code)


def train_here(*configs: Path) -> None:
    """In this process, which spares each run the start-up."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(load_config(configs), torch.device("cpu"))
    dist.destroy_process_group()


@torch.no_grad()
def bits_per_byte(folder: Path, texts: list[str]) -> float:
    """Each text is scored alone, after an end-of-document token."""
    checkpoint = Checkpoint.open(folder)
    model, tokenizer = plain_model(*stored_model(checkpoint), torch.device("cpu")), checkpoint.load_tokenizer()
    assert tokenizer is not None
    rows = sorted((torch.tensor([tokenizer.eod_id, *ids]) for ids in tokenizer.encode_batch(texts)), key=len)
    nats = 0.0
    for first in range(0, len(rows), 4):
        batch = torch.nn.utils.rnn.pad_sequence(rows[first : first + 4], batch_first=True, padding_value=-100)
        logits = model(batch[:, :-1].clamp_min(0))
        nats += F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").item()
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)


def experiment(arguments: argparse.Namespace, work: Path) -> None:
    fortunes = read_fortunes(arguments.fortunes)
    held_out, rest = fortunes[: arguments.held_out], fortunes[arguments.held_out :]
    corpus, config, tokenizer, base = work / "train.jsonl", work / "train.yml", work / "tokenizer", work / "base"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in rest))
    make(base, "import", "--no-check", MODEL)
    make(tokenizer, "train-tokenizer", "--input", corpus, "--vocab-size", arguments.vocab_size, "--compare", MODEL)

    print(f"{len(''.join(rest).encode()):,} bytes of text, and {len(''.join(held_out).encode()):,} held out\n")
    print(f"| Method | After the swap | After {arguments.steps} steps |\n|---|---|---|")
    print(f"| The original tokenizer | {bits_per_byte(base, held_out):.2f} | |", flush=True)
    for method in arguments.methods:
        swapped, trained = work / method.replace(" ", ""), work / f"{method.replace(' ', '')}-trained"
        text = ("--text", corpus, *FASTTEXT) if method == "focus" else ()
        make(swapped, "swap-tokenizer", *text, "--tokenizer", tokenizer, "--method", *method.split(), base)
        keys = TRAINING | {"data_path": str(corpus), "train_iters": arguments.steps, "log_dir": f"{trained}-log"}
        config.write_text(yaml.safe_dump(keys | {"load": str(swapped), "save": str(trained)}))
        train_here(swapped / "config.yml", config)
        before, after = (bits_per_byte(folder, held_out) for folder in (swapped, trained))
        print(f"| `{method}` | {before:.2f} | {after:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes/de"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--vocab-size", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=10, help="of 1,024 tokens each")
    parser.add_argument("--held-out", type=int, default=120, help="fortunes")
    parser.add_argument("--work", type=Path, help="keep the models here; the same command then goes on where it was")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := arguments.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        experiment(arguments, work)


if __name__ == "__main__":
    main()
