"""The training loop. It runs on every rank, once the default process group exists."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_lite.checkpoint import CheckpointStore
from megatron_lite.config import NeoXArgs
from megatron_lite.monitoring import Monitor
from megatron_lite.notices import notice
from megatron_lite.parallel.grid import GROUP_TIMEOUT
from megatron_lite.phases import enter_phase
from megatron_lite.training.assembly import assemble
from megatron_lite.training.job import open_job
from megatron_lite.training.summary import describe_run
from megatron_lite.training.trainer import Trainer


class Outcome(NamedTuple):
    step: int
    finished: bool
    stopped_by: str | None


def train(args: NeoXArgs, device: torch.device, stop_requested: Callable[[], str | None] = lambda: None) -> Outcome:
    _point_out_settings(args)
    store = CheckpointStore(args.checkpoint, dist.new_group(backend="gloo", timeout=GROUP_TIMEOUT))
    with Monitor(args, device, store.take_events) as monitor, store:
        start = store.find_start()
        job = open_job(args, dist.get_world_size(), start)
        enter_phase("waiting for the other ranks' data", bounded=False)
        run_id = [job.state.run_id]
        dist.broadcast_object_list(run_id)
        job.state.run_id = run_id[0]

        enter_phase("building the model")
        engine, kernels = assemble(job.args, job.sizes, device, monitor.timers)
        trainer = Trainer(job, engine, start, store, monitor, stop_requested)
        monitor.begin(describe_run(job, engine, kernels, start), engine.model)
        with _garbage_collection(args):
            outcome = _run(trainer)
        enter_phase("finishing the last checkpoint")
        store.wait()
        monitor.conclude(outcome.stopped_by)
        return outcome


def _run(trainer: Trainer) -> Outcome:
    job, run, checkpoint = trainer.job, trainer.args.run, trainer.args.checkpoint

    def validate_if_due(step: int) -> None:
        is_due = step >= job.total_steps or (step % job.eval_interval == 0 if step else run.eval_at_start)
        if job.valid is not None and is_due:
            trainer.evaluate("validation", job.valid, max(0, step - 1) // job.eval_interval)

    step = trainer.state.step
    if checkpoint.save and step == 0 and checkpoint.is_save_step(0):
        trainer.save()
    validate_if_due(step)  # a resumed run repeats the one that may have been cut short

    while trainer.state.step < job.total_steps:
        trainer.train_step()
        if trainer.spike_lasts:
            trainer.roll_back()
            if not trainer.stopped_by:
                validate_if_due(trainer.state.step)
                continue

        step = trainer.state.step
        is_last = step == job.total_steps
        is_exit = bool(run.exit_interval) and step % (run.exit_interval or 1) == 0
        reason = None if is_last else trainer.stopped_by or ("exit_interval" if is_exit else None)
        if checkpoint.save and (is_last or reason or checkpoint.is_save_step(step) or trainer.begins_annealing):
            trainer.save()
        if is_last or not trainer.stopped_by:
            validate_if_due(step)
        if reason:
            return Outcome(step, finished=False, stopped_by=reason)

    if job.test is not None:
        trainer.evaluate("test", job.test)
    return Outcome(trainer.state.step, finished=True, stopped_by=None)


@contextmanager
def _garbage_collection(args: NeoXArgs) -> Iterator[None]:
    gc.freeze()  # what exists now lives to the end, and looking through it again would take a second each time
    if args.run.gc_interval:
        gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


def _point_out_settings(args: NeoXArgs) -> None:
    if args.hints:
        notice(f"these keys are hints that change nothing here: {', '.join(args.hints)}")
    if args.checkpoint.save is None:
        asked = args.checkpoint.checkpoint_factor or args.checkpoint.extra_save_iters
        advice = "Add --set save=checkpoints --set load=checkpoints"
        notice(f"`save` is not set, so {'NO CHECKPOINT WILL BE KEPT' if asked else 'no checkpoint is kept'}. {advice}")
    kernels = args.kernels
    is_fused = kernels.mamba_inner_func_fusion or kernels.mamba_selective_scan_fusion
    if "mamba" in args.model.attention_config and not is_fused and "selective_scan" not in kernels.kernel_backends:
        notice("Mamba's scan is not fused, which is many times slower. Set mamba_inner_func_fusion: true")
