"""Everything between a config and a trainer that is ready for its first step."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.allocator import reuse_freed_memory
from megatron_lite.checkpoint import CheckpointStore
from megatron_lite.checkpoint.ranks import Ranks
from megatron_lite.config import NeoXArgs
from megatron_lite.monitoring import Monitor
from megatron_lite.parallel.mesh import GROUP_TIMEOUT
from megatron_lite.training.assembly import assemble
from megatron_lite.training.job import open_job
from megatron_lite.training.run_identity import identify_run
from megatron_lite.training.summary import describe_run
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.notices import notice
from megatron_lite.utils.phases import enter_phase


@contextmanager
def open_trainer(args: NeoXArgs, device: torch.device, stop_requested: Callable[[], str | None]) -> Iterator[Trainer]:
    _point_out_settings(args)
    store = CheckpointStore(args.checkpoint, dist.new_group(backend="gloo", timeout=GROUP_TIMEOUT))
    with ExitStack() as locks, Monitor(args, device, store.take_events) as monitor, store:
        start = store.find_start()
        job = open_job(args, dist.get_world_size(), start)
        enter_phase("waiting for the other ranks' data", bounded=False)
        run = Ranks(dist.group.WORLD).on_first(lambda: identify_run(job.args, start, job.state, locks))
        job.state.run_id, job.state.parent = run.run_id, run.parent
        if run.log_dir != Path(job.args.logging.log_dir):
            job = replace(job, args=job.args.with_keys(log_dir=str(run.log_dir)))

        enter_phase("building the model")
        engine, kernels = assemble(job.args, job.sizes, device, monitor.timers)
        trainer = Trainer(job, engine, start, store, monitor, stop_requested)
        monitor.begin(describe_run(job, engine, kernels, start, run), engine.model)
        if device.type == "cpu":
            reuse_freed_memory(job.args)
        with trainer.tasks.running(trainer.state.step), _garbage_collection(args):
            yield trainer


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
    for sublayer in args.model.sublayers:
        for message in sublayer.config.notices(args.kernels):
            notice(message)
