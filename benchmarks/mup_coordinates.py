"""Run muP's coordinate check from width 64 to 512 on each kind of layer, with muP and without, on the demo corpus."""

import argparse
from typing import Any

import megatron_lite as ml
from megatron_lite.verification.coordinates import judge_coordinates

COMMON = {
    "num_layers": 2,
    "hidden_size": 64,
    "mup_base_hidden_size": 64,
    "num_attention_heads": 4,
    "pos_emb": "rotary",
    "seq_length": 64,
}
MAMBA2 = {"attention_config": "mamba2", "mamba2_head_size": 16, "mamba2_state_size": 16}
EXPERTS = {"ffn_config": "moe", "moe_num_experts": 8, "moe_top_k": 2, "moe_router_type": "topk"}
MODELS: dict[str, dict[str, Any]] = {
    "transformer": {},
    "fixed-heads": {"head_size": 16, "init_method": "small_init", "output_layer_init_method": "wang_init"},
    "mamba": {"attention_config": "mamba", "mamba_inner_func_fusion": True},
    "mamba2": MAMBA2,
    "hybrid-moe": MAMBA2 | EXPERTS | {"attention_config": ["mamba2", "global"], "moe_ffn_hidden_size": 32},
    "mamba3": {"attention_config": "mamba3", "mamba3_head_size": 16, "mamba3_state_size": 16},
    "deltanet": {"attention_config": "gated_deltanet", "deltanet_key_head_size": 16},
    "mla": {"attention_config": "mla", "head_size": 16, "kv_lora_rank": 32, "qk_rope_head_size": 8},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizer", default="Adam")
    parser.add_argument("--lr", type=float, default=3e-3)
    options = parser.parse_args()
    print("| Model | With muP | Without |\n|---|---|---|")
    for name in options.models:
        keys = COMMON | MODELS[name] | {"optimizer": {"type": options.optimizer, "params": {"lr": options.lr}}}
        print(f"| {name} | {_outcome(keys | {'use_mup': True})} | {_outcome(keys)} |", flush=True)


def _outcome(keys: dict[str, Any]) -> str:
    """The verdict, and the range of the changes' exponents."""
    verdict = judge_coordinates(ml.load_config([], keys))
    exponents = [each.change_exponent or 0.0 for each in verdict.findings]
    return f"{'pass' if verdict.passes else 'fail'}, {min(exponents):+.2f} to {max(exponents):+.2f}"


if __name__ == "__main__":
    main()
