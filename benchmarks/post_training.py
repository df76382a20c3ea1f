"""Chat fine-tuning and DPO beside TRL's trainers, on a CPU: `python -m benchmarks.post_training`.

Each side makes one pass over the same synthetic conversations, in a process of its own, in fp32, with AdamW and
clipping, and without activation checkpointing. The time is that of all steps, and for DPO of the reference pass too.
"""

import argparse
import io
import json
import math
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.settings import Settings
from benchmarks.timing import describe_machine
from benchmarks.workers import lone_trainer
from megatron_lite.allocator import huge_page_variables
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.data.order import best_fit_order
from megatron_lite.interop.hf_import import import_model
from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.training.lookup import batch_of_step

CPU = torch.device("cpu")
LEARNING_RATE, PAIRS_PER_STEP, FULL = 1e-6, 4, 0.98
WORDS = {"user": 50, "assistant": 100}  # the medians of a turn; a word is about 1.5 tokens

# TRL needs the generation tags to find the assistant's turns.
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class Case(NamedTuple):
    objective: str
    model: str
    folder: Path
    """It holds the data, and the model as a checkpoint."""
    length: int
    micro_batch: int
    """In rows for fine-tuning, where it is also the global batch, and in pairs for DPO."""

    @property
    def data(self) -> Path:
        return self.folder / f"{self.objective}.jsonl"


class Result(NamedTuple):
    trained_tokens: int
    seconds: float
    peak_bytes: int


def write_data(case: Case, size: int) -> None:
    """`size` rows' worth of conversations, or so many pairs.

    The turns are stretches of Python's own manual, of log-normal lengths. No conversation has to be cut.
    """
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(case.model), random.Random(0)
    words = [word for topic in sorted(topics) for word in topics[topic].split() if word.isascii()]

    def turn(role: str) -> dict[str, str]:
        count = math.ceil(WORDS[role] * draw.lognormvariate(0, 0.7))
        first = draw.randrange(len(words) - count)
        return {"role": role, "content": " ".join(words[first : first + count])}

    def example() -> tuple[dict[str, Any], int]:
        if case.objective == "dpo":
            row = {"prompt": [turn("user")], "chosen": [turn("assistant")], "rejected": [turn("assistant")]}
            conversations = [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]
        else:
            row = {"messages": [turn(role) for _ in range(draw.choice((1, 1, 2, 3))) for role in WORDS]}
            conversations = [row["messages"]]
        tokens = max(map(len, tokenizer.apply_chat_template(conversations, chat_template=TEMPLATE)["input_ids"]))
        return (row, tokens) if tokens <= case.length else example()

    def fills_its_rows(lengths: np.ndarray) -> bool:
        """As a large dataset does. A few conversations would else leave much padding, which only we compute on."""
        order = best_fit_order(lengths, lengths > 0, case.length, np.random.RandomState(0))
        return len(order.shuffle) == size and lengths.sum() >= FULL * size * case.length

    rows: list[tuple[dict[str, Any], int]] = [example() for _ in range(size)]
    while case.objective == "sft" and not fills_its_rows(lengths := np.array([tokens for _, tokens in rows])):
        rows = [*rows, example()] if lengths.sum() < FULL * size * case.length else rows[1:]
    case.data.write_text("".join(json.dumps(row) + "\n" for row, _ in rows))


def our_config(case: Case, **others: Any) -> NeoXArgs:
    keys = {
        "load": str(case.folder / "base"),
        "finetune": True,
        "train_impl": "dpo" if case.objective == "dpo" else "normal",
        "train_data_paths": str(case.data),
        "data_cache_dir": tempfile.mkdtemp(dir=case.folder),
        "chat_template": TEMPLATE,
        "seq_length": case.length,
        "train_micro_batch_size_per_gpu": case.micro_batch,
        "train_batch_size": PAIRS_PER_STEP if case.objective == "dpo" else case.micro_batch,
        "train_epochs": 1,
        "optimizer": {"type": "Adam", "params": {"lr": LEARNING_RATE}},
        "eval_iters": 0,
        "device": "cpu",
        "log_dir": str(case.folder / "logs"),
    }
    return load_config(case.folder / "base/config.yml", keys | others)


def run_ours(case: Case, **others: Any) -> Result:
    args = our_config(case, **others)
    with redirect_stderr(io.StringIO()), lone_trainer(args) as trainer:
        steps, began = range(1, trainer.job.total_steps + 1), time.perf_counter()
        for _ in steps:
            trainer.train_step()  # the first computes the reference's log-probabilities for all
        seconds = time.perf_counter() - began
        trained = sum(sum(map(sum, batch_of_step(args, step, 1).is_trained)) for step in steps)
    return Result(trained, seconds, peak_memory_bytes(CPU))


def run_trl(case: Case, settings: Settings) -> Result:
    """With its best-fit packing for fine-tuning, and its cached reference for DPO, which it does not pack."""
    settings.tune_memory()
    import datasets
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model, chat_template=TEMPLATE, eos_token="<|im_end|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    keys: dict[str, Any] = {
        "output_dir": str(case.folder / "trl"),
        "max_length": case.length,
        "per_device_train_batch_size": case.micro_batch,
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        **dict.fromkeys(("bf16", "activation_checkpointing"), False),
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    times: list[float] = []

    class TimedDPOTrainer(trl.DPOTrainer):
        def compute_ref_log_probs(self, *arguments: Any) -> Any:
            began = time.perf_counter()
            log_probs = super().compute_ref_log_probs(*arguments)
            times.append(time.perf_counter() - began)
            return log_probs

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        data = datasets.Dataset.from_json(str(case.data), cache_dir=tempfile.mkdtemp(dir=case.folder))
        if case.objective == "dpo":
            accumulation = PAIRS_PER_STEP // case.micro_batch
            config = trl.DPOConfig(**keys, gradient_accumulation_steps=accumulation, precompute_ref_log_probs=True)
            trainer = TimedDPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)
        else:
            config = trl.SFTConfig(**keys, packing=True, assistant_only_loss=True)
            trainer = trl.SFTTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)
        with settings.applied():
            began = time.perf_counter()
            trainer.train()
            times.append(time.perf_counter() - began)
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    masks = (each["completion_mask"] if case.objective == "dpo" else each["labels"] >= 0 for each in batches)
    return Result(sum(int(mask[:, 1:].sum()) for mask in masks), sum(times), peak_memory_bytes(CPU))


def apart(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work).result()


def compare(case: Case, settings: Settings) -> str:
    with patch.dict("os.environ", huge_page_variables(our_config(case))):
        ours = apart(partial(run_ours, case))
    with settings.for_new_processes():
        theirs = apart(partial(run_trl, case, settings))
    rates = [each.trained_tokens / each.seconds for each in (ours, theirs)]
    cells = [
        cell
        for each, rate in zip((ours, theirs), rates, strict=True)
        for cell in (f"{each.trained_tokens:,}", f"{rate:.1f}", f"{each.peak_bytes / 1e9:.2f}")
    ]
    ratios = f"{rates[0] / rates[1]:.2f}x", f"{ours.peak_bytes / theirs.peak_bytes:.0%}"
    title = (
        f"DPO, micro-batch of {case.micro_batch}"
        if case.objective == "dpo"
        else f"Fine-tuning, rows of {case.length:,}"
    )
    return f"| {' | '.join([title, *cells, *ratios])} |"


def main(argv: list[str] | None = None) -> None:
    offered = Settings.offered(CPU)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one with ChatML's two tokens")
    parser.add_argument("--lengths", nargs="*", type=int, default=(1024, 2048), help="of a row in fine-tuning")
    parser.add_argument("--tokens", type=int, default=4096, help="of fine-tuning, for each length")
    parser.add_argument("--pairs", nargs="*", type=int, choices=(1, 2, 4), default=(1,), help="in DPO's micro-batch")
    parser.add_argument("--steps", type=int, default=2, help=f"of DPO, each of {PAIRS_PER_STEP} pairs")
    parser.add_argument("--without", nargs="+", choices=offered.names, default=(), help="settings to keep from TRL")
    options = parser.parse_args(argv)
    settings = Settings(**{name: name not in options.without for name in offered.names})

    with tempfile.TemporaryDirectory() as name:
        import_model(options.model, (folder := Path(name)) / "base", check=False)
        cases = [(Case("sft", options.model, folder, each, 1), options.tokens // each) for each in options.lengths]
        cases += [
            (Case("dpo", options.model, folder, 1024, each), options.steps * PAIRS_PER_STEP) for each in options.pairs
        ]
        print(f"{describe_machine(CPU)}. TRL runs with: {settings}\n")
        print("| | Trained tokens | Per second | Peak GB | TRL's tokens | Per second | Peak GB | Speed | Memory |")
        print("|---" * 9 + "|", flush=True)
        for number, (case, size) in enumerate(cases):
            write_data(case, size)
            if number == 0:  # a step of one layer compiles our kernels, which are then cached on disk
                once = {"num_layers": 1, "load": None, "finetune": None, "train_epochs": None, "train_iters": 1}
                apart(partial(run_ours, case, **once))
            print(compare(case, settings), flush=True)


if __name__ == "__main__":
    main()
