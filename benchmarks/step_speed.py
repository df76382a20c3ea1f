"""Time whole training steps beside every peer that is installed.

    python -m benchmarks.step_speed [CASE ...] [--device cuda] [--micro-batch 8] [--repeats 3] [--alone]

A CPU runs in fp32 and a GPU in bf16, without recomputation. On a GPU, transformers' Mamba prefers mamba-ssm.
Each side runs with its own defaults. THP_MEM_ALLOC_ENABLE=1 gives all of them huge pages.
"""

import argparse
import statistics
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from benchmarks.timing import describe_machine, matrix_product_rate, seconds
from benchmarks.workers import Contestant, Worker, ours, theirs
from megatron_lite.allocator import huge_page_variables
from megatron_lite.config import load_config
from megatron_lite.model import Build, LanguageModel


@dataclass(frozen=True)
class Case:
    config: str
    keys: dict[str, Any] = field(default_factory=dict)
    peer: str | None = None
    peer_keys: dict[str, Any] = field(default_factory=dict)
    lengths: tuple[int, ...] = (2048,)


SMALL = {"num_layers": 4, "padded_vocab_size": 4096, "no_weight_tying": True}
PYTHIA = {"num_attention_heads": 12, "intermediate_size": 3072, "rotary_pct": 0.25}
CASES = {
    "mamba": Case("mamba-160m", SMALL, "mamba", {"use_mambapy": True}),
    "mamba2": Case("mamba2-130m", SMALL, "mamba2", {"num_heads": 24, "n_groups": 1}),
    "mamba-160m": Case("mamba-160m"),
    "pythia-160m": Case("pythia-160m", {"bias_gelu_fusion": False}, "gpt_neox", PYTHIA),
    "long": Case("mamba-160m", SMALL, lengths=(2048, 20480)),
}


class Entry(NamedTuple):
    contestant: Contestant
    tokens: int
    variables: dict[str, str]


def contestants(case: Case, options: argparse.Namespace) -> dict[str, Entry]:
    keys = case.keys | {
        "train_micro_batch_size_per_gpu": options.micro_batch,
        "gradient_accumulation_steps": 1,
        "checkpoint_activations": False,
        "wall_clock_breakdown": False,
        "compile": options.compile,
        "fp16": None,
        "precision": "bfloat16" if options.device.type == "cuda" else "fp32",
    }
    found = {}
    for length in case.lengths:
        own_keys = keys | {"seq_length": length}
        found[f"megatron-lite, {length:,} tokens"] = Entry(
            partial(ours, case.config, own_keys),
            options.micro_batch * length,
            huge_page_variables(load_config(case.config, own_keys)),
        )
    needs = ["transformers", *["mambapy"] * (case.peer == "mamba")]
    if case.peer and not options.alone and all(map(find_spec, needs)):
        model, shape = load_config(case.config, keys).model, (options.micro_batch, case.lengths[0])
        sizes = {
            "hidden_size": model.hidden_size,
            "num_hidden_layers": model.num_layers,
            "vocab_size": model.vocab_size,
        }
        peer_keys = case.peer_keys | sizes | {"tie_word_embeddings": False}
        found[" + ".join(needs)] = Entry(partial(theirs, case.peer, peer_keys, shape), shape[0] * shape[1], {})
    return found


def run_case(name: str, options: argparse.Namespace) -> None:
    case, device = CASES[name], options.device
    entries = contestants(case, options)
    workers = {label: Worker(entry.contestant, device, entry.variables) for label, entry in entries.items()}
    times: dict[str, list[float]] = {label: [] for label in workers}
    rates = []
    for _ in range(1 + options.repeats):  # in turns, so that a slow spell of the machine hits all alike
        rates.append(matrix_product_rate(device, torch.bfloat16 if device.type == "cuda" else torch.float32, 3))
        for label, worker in workers.items():
            times[label].append(seconds(worker.step, torch.device("cpu")))

    model = LanguageModel(Build(load_config(case.config, case.keys).model))
    multiplied = model.parameter_count - model.specs["embedding.weight"].sharding.numel
    rate = statistics.median(rates)
    print(f"\n{name}: {multiplied:,} parameters beside the embedding; matrix products at {rate / 1e9:,.0f} GFLOP/s")
    print(f"  {'':<30}{'tokens/s':>10}{'of that rate':>14}{'peak GB':>9}{'step kB/token':>15}")
    speeds = {}
    for label, worker in workers.items():
        tokens = entries[label].tokens
        speed = speeds[label] = tokens / statistics.median(times[label][1:])
        per_token = (worker.peak_bytes - worker.idle_bytes) / tokens / 1e3
        share = 6 * multiplied * speed / rate
        print(f"  {label:<30}{speed:>10,.0f}{share:>14.0%}{worker.peak_bytes / 1e9:>9.2f}{per_token:>15,.0f}")
        worker.close()
    first, *others = workers
    for other in others:
        memory = workers[first].peak_bytes / workers[other].peak_bytes
        ratio = speeds[first] / speeds[other]
        print(f"  the first is {ratio:.2f} times as fast as {other}, in {memory:.0%} of its memory")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile our blocks")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print(describe_machine(options.device))
    for name in options.cases or CASES:
        run_case(name, options)


if __name__ == "__main__":
    main()
