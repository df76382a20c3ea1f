"""DPO, KTO and reward models."""

from megatron_lite.data.preferences.sequences import read_example
from tests.keys.runs import metric, opened
from tests.keys.table import Observation, row, rows

SPLITS = ("train", "valid", "test")
FILES = {"data_path": None, "split": None, "eval_iters": 1, "train_iters": 2}
PAIRS = FILES | {"train_impl": "dpo"}
RATED = FILES | {"train_impl": "kto"}
for split in SPLITS:
    PAIRS |= {f"pos_{split}_data_paths": "../ids", f"neg_{split}_data_paths": "../other-ids"}
    PAIRS |= {f"pos_{split}_label_data_paths": "../ids", f"neg_{split}_label_data_paths": "../other-ids"}
    RATED |= {f"{split}_data_paths": "../ids", f"{split}_reward_data_paths": "../rewards"}


def examples(split):
    def look(job):
        found = [read_example(getattr(job, split), sample, job.args.loss) for sample in range(4)]
        return [([each.digest for each in example.sequences], example.reward) for example in found]

    return Observation(opened, look)


LOSS = metric("train/loss")

ROWS = [
    *rows(LOSS, {"dpo_beta": 0.5, "dpo_reference_free": True}, PAIRS | {"eval_iters": 0}),
    *rows(LOSS, {"kto_beta": 0.5, "kto_desirable_weight": 2, "kto_undesirable_weight": 2}, RATED | {"eval_iters": 0}),
    row("dataset_impl", "pairwise", LOSS, PAIRS | {"eval_iters": 0}, is_inert=True),
    *(
        each
        for split in SPLITS
        for each in (
            row(f"pos_{split}_data_paths", "../other-ids", examples(split), PAIRS),
            row(f"neg_{split}_data_paths", "../ids", examples(split), PAIRS),
            row(f"pos_{split}_label_data_paths", "../labels", examples(split), PAIRS),
            row(f"neg_{split}_label_data_paths", "../labels", examples(split), PAIRS),
            row(f"{split}_reward_data_paths", "../other-rewards", examples(split), RATED),
        )
    ),
]
