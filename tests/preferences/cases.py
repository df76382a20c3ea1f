"""Synthetic preferences of mixed lengths, and tiny runs on them."""

import json
from pathlib import Path

STEPS = 4
KEYS = {
    "dpo": {"dpo_beta": 0.3},
    "kto": {"kto_beta": 0.2, "kto_desirable_weight": 1.5, "kto_undesirable_weight": 0.5},
    "rm": {"z_loss": 0.01},
}


def said(role, content):
    return {"role": role, "content": content}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def row(objective, n):
    prompt, good, bad = [said("user", f"{n * 37} x {n % 7}")], str(n * 37 * (n % 7)), "no" + "!" * (n % 5)
    if objective == "kto":
        return {"prompt": prompt, "completion": [said("assistant", good if n % 3 else bad)], "label": n % 3 > 0}
    return {"prompt": prompt, "chosen": [said("assistant", good)], "rejected": [said("assistant", bad)]}


def run_keys(folder, objective, numbers=range(80), **others):
    """On top of `TINY`. With SGD, no error in a gradient's size can hide."""
    path = Path(folder) / f"{objective}-{numbers.start}.jsonl"
    if not path.exists():
        write_rows(path, (row(objective, n) for n in numbers))
    keys = {"train_impl": objective, "data_path": str(path), "chat_template": "plain", "seq_length": 40}
    keys |= {"optimizer": {"type": "sgd", "params": {"lr": 0.02}}, "gradient_clipping": 0, "weight_decay": 0}
    return keys | {"train_iters": STEPS, "lr_decay_style": "constant", "warmup": 0} | KEYS[objective] | others
