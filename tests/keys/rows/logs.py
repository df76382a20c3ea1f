"""What is recorded about a run."""

import re
from unittest.mock import patch

from tests.keys.runs import names_in, recorded, steps_with, trained
from tests.keys.table import Observation, in_one_run, row


def as_wandb_sees_it(keys):
    import wandb

    seen, start = {}, wandb.init

    def init(**options):
        run = start(**options)
        seen.update(project=run.project, team=run.entity, group=run.group, run_name=run.name)
        seen["host"] = run.settings.base_url
        return run

    with patch.object(wandb, "init", init):
        trained(keys)
    return seen


def in_wandb(name, value):
    observation = Observation(as_wandb_sees_it, lambda seen: seen[name])
    return row(f"wandb_{name}", value, observation, {"use_wandb": True}, becomes=value, wide=True)


def _grams_per_kwh(record):
    return round(1000 * record["energy"]["co2_kg"] / record["energy"]["kwh"])


PRINTED = Observation(trained, lambda run: re.findall(r"^step (\d+)/", run.stderr, re.MULTILINE))
EVERY_STEP = [1, 2, 3]
WINDOW = {"profile_step_start": 2, "profile_step_stop": 2}
PROFILED = WINDOW | {"profile": True, "memory_profiling": True}

ROWS = [
    row("log_dir", "elsewhere", names_in("elsewhere/metrics.jsonl"), becomes=["metrics.jsonl"]),
    *in_one_run(
        row("log_interval", 2, PRINTED, becomes=["1", "2", "3"]),
        row("wall_clock_breakdown", True, steps_with("timers/"), becomes=EVERY_STEP),
        row("peak_theoretical_tflops", 1, steps_with("runtime/model_flops_utilization"), becomes=EVERY_STEP),
        row("log_logit_mean", True, steps_with("train/logit_mean"), becomes=EVERY_STEP),
        row("log_param_norm", True, steps_with("parameter_norms/"), becomes=EVERY_STEP),
        row("log_grad_norm", True, steps_with("gradient_norms/"), becomes=EVERY_STEP),
        row("log_grad_pct_zeros", True, steps_with("pct_grad_zeros/"), becomes=EVERY_STEP),
        row("log_optimizer_states", True, steps_with("optimizer_state_norms/"), becomes=EVERY_STEP),
        row("probe_interval", 2, names_in("logs/run/probes/*")),
        row("stage_name", "anneal", recorded(lambda record: list(record["stages"])), becomes=["anneal"]),
    ),
    *in_one_run(
        row("profile", True, names_in("logs/run/profile/*trace*"), WINDOW, wide=True),
        row("memory_profiling", True, names_in("logs/run/profile/*memory*"), WINDOW, wide=True),
    ),
    *in_one_run(
        row("profile_step_start", 1, names_in("logs/run/profile/steps-1-*"), PROFILED, wide=True),
        row("profile_step_stop", 3, names_in("logs/run/profile/steps-*-3.*"), PROFILED, wide=True),
        row("memory_profiling_path", "snapshots", names_in("snapshots/*"), PROFILED, wide=True),
    ),
    *in_one_run(
        row("tensorboard_dir", "board", names_in("board/*tfevents*"), wide=True),
        row("use_wandb", True, names_in("logs/run/wandb/offline-run-*/*.wandb"), wide=True),
        row("track_energy", True, recorded(lambda record: record["energy"] is not None), wide=True),
    ),
    row("carbon_intensity", 50, recorded(_grams_per_kwh), {"track_energy": True}, becomes=50, wide=True),
    *in_one_run(
        *(in_wandb(name, f"my-{name}") for name in ("project", "team", "group", "run_name")),
        in_wandb("host", "http://127.0.0.1:9"),
    ),
]
