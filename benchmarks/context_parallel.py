"""Memory per rank and tokens/s on long sequences, with one rank and with two context-parallel ones.

    python -m benchmarks.context_parallel [MODEL...]

Each figure is from a real `train` command. The activations are the part of its peak that grows with the length: twice
the excess over a run at half the length. It fails if the hybrid's fall by less than 40%.
"""

import sys

from benchmarks.layouts import measure

LONG, SHORT = 8192, 4096
# At this width `train` hands freed tensors back to the system, so a CPU's resident memory is that of the live ones.
SIZES = [
    *("num_layers=4", "hidden_size=512", "num_attention_heads=4", "padded_vocab_size=512"),
    *("ffn_config=mlp", "ffn_hidden_size=1024", "mamba2_state_size=64", "document_masking=true"),
    *("train_micro_batch_size_per_gpu=1", "gradient_accumulation_steps=1", "train_iters=2", "eval_iters=0"),
]
MODELS = {
    "hybrid": ["mamba2", "gated_deltanet", "mamba", "flash"],
    **{mixer: [mixer] for mixer in ("flash", "mamba", "mamba2", "mamba3", "gated_deltanet")},
}


def main(names: list[str]) -> int:
    print("| Model | CP | Tokens/s | Peak GB per rank | Activations, GB | Fall |\n|---|---|---|---|---|---|")
    falls = {}
    for name in names or ["hybrid"]:
        activations = []
        for ranks in (1, 2):
            keys = [*SIZES, f"attention_config=[[{MODELS[name]}, all]]", f"context_parallel_size={ranks}"]
            (_, half), (speed, peak) = (measure("demo", ranks, [*keys, f"seq_length={each}"]) for each in (SHORT, LONG))
            activations.append(2 * (peak - half))
            falls[name] = 1 - activations[-1] / activations[0]
            memory = f"{peak / 1e9:.2f} | {activations[-1] / 1e9:.2f} | {falls[name]:.0%}"
            print(f"| {name} | {ranks} | {speed:,.0f} | {memory} |", flush=True)
    return int(falls.get("hybrid", 1) < 0.4)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
