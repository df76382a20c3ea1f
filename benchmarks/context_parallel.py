"""Memory per rank and tokens/s on long sequences, with one rank and with two context-parallel ones.

    python -m benchmarks.context_parallel [MODEL...]

Each figure is from a real `train` command. The activations are its peak less that of the same run on short sequences,
which leaves out the weights, the optimizer and the process itself. It fails if the hybrid's fall by less than 40%.
"""

import sys

from benchmarks.layouts import measure

LONG, SHORT = 4096, 64
# At this width `train` hands freed tensors back to the system, so a CPU's resident memory is that of the live ones.
SIZES = [
    *("num_layers=4", "hidden_size=512", "num_attention_heads=4", "padded_vocab_size=512"),
    *(
        "ffn_config=mlp",
        "ffn_hidden_size=1024",
        "mamba2_state_size=64",
        "document_masking=true",
        "checkpoint_activations=false",
    ),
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
            (_, idle), (speed, peak) = (measure("demo", ranks, [*keys, f"seq_length={each}"]) for each in (SHORT, LONG))
            activations.append(peak - idle)
            falls[name] = 1 - activations[-1] / activations[0]
            cells = (
                name,
                ranks,
                f"{speed:,.0f}",
                f"{peak / 1e9:.2f}",
                f"{activations[-1] / 1e9:.2f}",
                f"{falls[name]:.0%}",
            )
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return int(falls.get("hybrid", 1) < 0.4)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
