"""Greedy decoding beside transformers' `generate` on the same random weights, and Mamba's cost as its context grows.

python -m benchmarks.decoding [--models NAME...] [--tokens N] [--repeats N]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch

from benchmarks.timing import describe_machine, interleaved_medians
from megatron_lite import DecodingCache, load_model
from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.predictor import Predictor, padded
from megatron_lite.interop.comparison import import_transformers
from megatron_lite.interop.hf_import import import_model

_SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "vocab_size": 8192}
MODELS: dict[str, dict[str, Any]] = {
    "gpt_neox": _SIZES | {"num_attention_heads": 8, "intermediate_size": 2048},
    "llama": _SIZES | {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 1408},
    "mamba": _SIZES,
    "mamba2": _SIZES | {"num_heads": 16, "n_groups": 1, "chunk_size": 64},
}
PROMPT_LENGTHS = {"one prompt": [64], "8 unequal prompts": list(range(8, 72, 8))}
CONTEXTS = (16, 4096)


def twins(name: str, device: torch.device) -> tuple[Predictor, Any]:
    transformers = import_transformers("this benchmark")
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **MODELS[name]))
    theirs.generation_config.eos_token_id = None
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(f"{folder}/theirs")
        import_model(f"{folder}/theirs", Path(folder, "ours"), check=False)
        return Predictor(load_model(Path(folder, "ours"), device)), theirs.to(device).eval()


def compare(ours: Predictor, theirs: Any, lengths: list[int], tokens: int, repeats: int) -> dict[str, float]:
    """New tokens per second, the prompts' pass included."""
    rows = [Random(length).choices(range(1, _SIZES["vocab_size"]), k=length) for length in lengths]
    given = padded(rows, ours.device, left=True)
    options = {"attention_mask": (given > 0).long(), "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    jobs = {
        "ours": partial(Decoder(ours), [Prompt(row, tokens) for row in rows]),
        "transformers": partial(theirs.generate, given, **options),
    }
    if ours.graphs is not None:
        plain = Predictor(ours.model)
        plain.graphs = None
        jobs["without a graph"] = partial(Decoder(plain), *jobs["ours"].args)
    if [each.tokens for each in jobs["ours"]()] != jobs["transformers"]()[:, -tokens:].tolist():
        print("  (the two chose different tokens)")
    medians = interleaved_medians(jobs, ours.device, repeats, warmups=0)
    return {name: len(rows) * tokens / seconds for name, seconds in medians.items()}


@torch.no_grad()
def seconds_per_token(ours: Predictor, repeats: int) -> dict[str, float]:
    jobs, token = {}, padded([[1]], ours.device)
    for context in CONTEXTS:
        ours.transform(token.expand(1, context), cache=(cache := DecodingCache()))
        jobs[f"{context:,}"] = partial(ours.model, token, cache=cache)
    return interleaved_medians(jobs, ours.device, 10 * repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(describe_machine(device))
    torch.manual_seed(0)
    for name in arguments.models:
        ours, theirs = twins(name, device)
        for case, lengths in PROMPT_LENGTHS.items():
            rates = compare(ours, theirs, lengths, arguments.tokens, arguments.repeats)
            print(
                f"{name}, {case}, tokens/s:", "; ".join(f"{who} {rate:.0f}" for who, rate in rates.items()), flush=True
            )
        if ours.is_unbounded:
            for context, seconds in seconds_per_token(ours, arguments.repeats).items():
                print(f"{name}, after {context} tokens: {1000 * seconds:.1f} ms per token", flush=True)


if __name__ == "__main__":
    main()
