"""Time whole training steps beside every peer that is installed.

    python -m benchmarks.step_speed [CASE ...] [--device cuda] [--micro-batch 8] [--repeats 3] [--alone]

A CPU runs in fp32 and a GPU in bf16, without activation checkpointing. A peer gets every process-wide setting that the
trainer has, less those that slow it down. Its memory is the least that it needed under any of them.
"""

import argparse
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.peers import PEERS, has_experts
from benchmarks.settings import Settings
from benchmarks.timing import describe_machine, matmul_rate, seconds
from benchmarks.workers import Worker, fastest_variant, our_worker, peer_worker
from megatron_lite.config import load_config
from megatron_lite.kernels import usual_dtype
from megatron_lite.model import Build, LanguageModel


@dataclass(frozen=True)
class Case:
    config: str
    keys: dict[str, Any] = field(default_factory=dict)
    has_peers: bool = False
    lengths: tuple[int, ...] = (2048,)
    rows: int = 1
    """Multiplies the micro-batch."""


SMALL: dict[str, Any] = {"num_layers": 4, "padded_vocab_size": 4096, "no_weight_tying": True}
# Published models at a hidden size of 512. Their heads keep their sizes; other widths and the length are in proportion.
NARROW = SMALL | {"hidden_size": 512, "num_attention_heads": 4}
# transformers' loop leaves the routers' losses out, so ours does too.
EXPERTS = NARROW | {"moe_aux_loss_weight": 0, "moe_z_loss_weight": 0, "expert_parallel_size": 1}
QWEN3_NEXT = EXPERTS | {"num_kv_heads": 1, "deltanet_key_heads": 4, "deltanet_value_heads": 8}
QWEN3_NEXT |= {"moe_num_experts": 128, "moe_ffn_hidden_size": 128, "moe_shared_ffn_hidden_size": 128}
NEMOTRON_H = NARROW | {"num_kv_heads": 1, "mamba2_groups": 1, "ffn_hidden_size": 2688, "num_layers": 9}
NEMOTRON_H |= {"attention_config": [[["mamba2", "none"], 3], [["mamba2", "flash", "none"], 1]]}
NEMOTRON_H |= {"ffn_config": [[["none", "mlp"], 3], [["none", "none", "mlp"], 1]]}
NEMOTRON_H |= {"mamba2_chunk_size": 64}  # on a CPU, transformers is faster so than with the published 128
narrow_case = partial(Case, has_peers=True, lengths=(1024,), rows=2)
CASES = {
    "mamba": Case("mamba-160m", SMALL, has_peers=True),
    "mamba2": Case("mamba2-130m", SMALL, has_peers=True),
    "mamba-160m": Case("mamba-160m"),
    "pythia-160m": Case("pythia-160m", {"bias_gelu_fusion": False}, has_peers=True),
    "qwen3-next": narrow_case("qwen3-next-80b", QWEN3_NEXT),
    "nemotron-h": narrow_case("nemotron-h-8b", NEMOTRON_H),
    "olmoe": narrow_case("olmoe-1b-7b", EXPERTS | {"moe_ffn_hidden_size": 256}),
    "long": Case("mamba-160m", SMALL, lengths=(2048, 20480)),
}


class Entry(NamedTuple):
    worker: Worker
    tokens: int
    settings: Settings | None = None
    """Only a peer has this and the next field."""
    least_peak_bytes: int | None = None

    @property
    def peak_bytes(self) -> int:
        return self.least_peak_bytes or self.worker.peak_bytes


def contestants(case: Case, options: argparse.Namespace) -> dict[str, Entry]:
    device, micro = options.device, options.micro_batch * case.rows
    keys = case.keys | {
        "seq_length": case.lengths[0],
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": 1,
        "checkpoint_activations": False,
        "wall_clock_breakdown": False,
        "compile": options.compile,
        "fp16": None,
        "precision": "bfloat16" if device.type == "cuda" else "fp32",
    }
    found = {}
    for length in case.lengths:
        worker = our_worker(case.config, keys | {"seq_length": length}, device)
        found[f"megatron-lite, {length:,} tokens"] = Entry(worker, micro * length)
    args = load_config(case.config, keys)
    for name, peer in PEERS.items():
        if case.has_peers and not options.alone and peer.has(args.model) and not peer.refusal(device):
            start = partial(peer_worker, name, case.config, keys, device=device)
            offered = Settings.offered(device, has_experts(args.model))
            worker, settings, least = fastest_variant(start, offered, options.trials)
            found[name] = Entry(worker, args.batch_sizes(1).tokens, settings, least)
    return found


def run_case(name: str, options: argparse.Namespace) -> None:
    case, device = CASES[name], options.device
    entries = contestants(case, options)
    times: dict[str, list[float]] = {label: [] for label in entries}
    rates = []
    for _ in range(options.repeats):  # in turns, so that a slow spell of the machine hits all alike
        rates.append(matmul_rate(device, usual_dtype(device), 3))
        for label, entry in entries.items():
            times[label].append(seconds(entry.worker.step, torch.device("cpu")))

    model = LanguageModel(Build(load_config(case.config, case.keys).model))
    multiplied = model.active_parameter_count - model.specs["embedding.weight"].sharding.numel
    rate = statistics.median(rates)
    print(f"\n{name}: {multiplied:,} active parameters beside the embedding; matmuls at {rate / 1e9:,.0f} GFLOP/s")
    print(f"  {'':<30}{'tokens/s':>10}{'of that rate':>14}{'peak GB':>9}{'step kB/token':>15}")
    speeds = {}
    for label, entry in entries.items():
        speed = speeds[label] = entry.tokens / statistics.median(times[label])
        per_token = (entry.peak_bytes - entry.worker.idle_bytes) / entry.tokens / 1e3
        share = 6 * multiplied * speed / rate
        row = f"  {label:<30}{speed:>10,.0f}{share:>14.0%}{entry.peak_bytes / 1e9:>9.2f}{per_token:>15,.0f}"
        print(row + (f"  with {entry.settings}" if entry.settings else ""))
        entry.worker.close()
    first, *others = entries
    for other in others:
        memory = entries[first].peak_bytes / entries[other].peak_bytes
        ratio = speeds[first] / speeds[other]
        print(f"  the first is {ratio:.2f} times as fast as {other}, in {memory:.0%} of its memory", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trials", type=int, default=2, help="steps by which each of a peer's settings is judged")
    parser.add_argument("--compile", action="store_true", help="compile our layers")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    options = parser.parse_args(argv)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    print(describe_machine(options.device))
    for name in options.cases or CASES:
        run_case(name, options)


if __name__ == "__main__":
    main()
