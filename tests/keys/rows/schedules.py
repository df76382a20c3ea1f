"""The schedules of the batch size and the sequence length, and multi-token prediction."""

from tests.keys.runs import metric, opened
from tests.keys.table import Observation, row

LENGTHS = Observation(opened, lambda job: [job.state.order.stride_of(step).seq_length for step in range(1, 9)])


def curriculum(schedule_type, **keys):
    block = {"min_difficulty": 2, "max_difficulty": 8, "schedule_type": schedule_type, "schedule_config": keys}
    return {"curriculum_learning": block}


ROOT = curriculum("fixed_root", total_curriculum_step=8, difficulty_step=1, root_degree=2)
LISTED = curriculum("fixed_discrete", difficulty=[2, 8], max_step=[3])
OWN = "curriculum_learning.schedule_config"

ROWS = [
    row("mtp_heads", 1, metric("train/grad_norm")),
    row("mtp_loss_weight", 1.0, metric("train/grad_norm"), {"mtp_heads": 1}),
    row("batch_size_schedule", [[2, 8]], metric("train/tokens")),
    row("curriculum_learning.enabled", False, LENGTHS, ROOT),
    row("curriculum_learning.curriculum_type", "seqlen", metric("train/lm_loss"), ROOT, is_inert=True),
    row("curriculum_learning.min_difficulty", 6, LENGTHS, ROOT),
    row("curriculum_learning.max_difficulty", 4, LENGTHS, ROOT),
    row("curriculum_learning.schedule_type", "fixed_linear", LENGTHS, ROOT),
    row(f"{OWN}.total_curriculum_step", 4, LENGTHS, ROOT),
    row(f"{OWN}.difficulty_step", 4, LENGTHS, ROOT),
    row(f"{OWN}.root_degree", 1, LENGTHS, ROOT),
    row(f"{OWN}.difficulty", [4, 8], LENGTHS, LISTED, becomes=[4] * 3 + [8] * 5),
    row(f"{OWN}.max_step", [5], LENGTHS, LISTED, becomes=[2] * 5 + [8] * 3),
]
