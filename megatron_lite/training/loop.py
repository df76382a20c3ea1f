"""The training loop. It runs on every rank, once the default process group exists."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.training.optim.ema import point_out_long_half_life
from megatron_lite.training.startup import open_trainer
from megatron_lite.training.step_sizes import point_out_schedules
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.inert_keys import add_inert_keys
from megatron_lite.utils.notices import notice


class Outcome(NamedTuple):
    step: int
    finished: bool
    stopped_by: str | None


def train(args: NeoXArgs, device: torch.device, stop_requested: Callable[[], str | None] = lambda: None) -> Outcome:
    add_inert_keys(args.inert_keys())
    with open_trainer(args, device, stop_requested) as trainer:
        point_out_schedules(trainer.args, trainer.job.budget)
        point_out_long_half_life(trainer.args.optimization, trainer.job.budget)
        outcome = _run(trainer)
        trainer.conclude(outcome.stopped_by)
        return outcome


def _run(trainer: Trainer) -> Outcome:
    job, run, checkpoint = trainer.job, trainer.args.run, trainer.args.checkpoint

    def validate_if_due(step: int) -> None:
        if job.is_validation_step(step):
            trainer.prepare_reference(step)
            trainer.validation.validate(step)
            trainer.tasks.evaluate(step)

    step = trainer.state.step
    if checkpoint.save and step == 0 and job.is_save_step(0):
        trainer.save()
    validate_if_due(step)  # a resumed run repeats the one that may have been cut short

    while trainer.state.step < job.total_steps:
        trainer.train_step()
        trainer.tasks.poll()
        if trainer.spike_lasts:
            trainer.roll_back()
            if not trainer.stopped_by:
                validate_if_due(trainer.state.step)
                continue

        step = trainer.state.step
        is_last = step == job.total_steps
        is_new = step > job.state.step  # a rollback can lead back over the exit that this launch followed
        is_exit = is_new and run.exit_interval is not None and step % run.exit_interval == 0
        reason = None if is_last else trainer.stopped_by or ("exit_interval" if is_exit else None)
        if checkpoint.save and (is_last or reason or job.is_save_step(step) or trainer.begins_annealing):
            trainer.save()
        if is_last or not trainer.stopped_by:
            validate_if_due(step)
        if reason:
            return Outcome(step, finished=False, stopped_by=reason)

    if (state := trainer.state).last_good_step < state.step:
        notice(f"the run ends with skipped steps: none after step {state.last_good_step:,} made an update")
    trainer.validation.test(trainer.state.step)
    return Outcome(trainer.state.step, finished=True, stopped_by=None)
