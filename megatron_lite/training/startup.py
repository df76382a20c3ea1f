"""Everything between a config and a trainer that is ready for its first step."""

import gc
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_lite.allocator import reuse_freed_memory
from megatron_lite.checkpoint import CheckpointStore
from megatron_lite.checkpoint.folder import steps_in
from megatron_lite.checkpoint.ranks import Ranks
from megatron_lite.config import NeoXArgs
from megatron_lite.config.checkpoint_config import CONFIG_FILE
from megatron_lite.config.precision import HalfPrecision
from megatron_lite.data import Tokenizer
from megatron_lite.monitoring import Monitor
from megatron_lite.parallel.mesh import GROUP_TIMEOUT
from megatron_lite.training.assembly import assemble
from megatron_lite.training.job import Job, open_job
from megatron_lite.training.objectives import Objective
from megatron_lite.training.objectives.preference import PreferenceObjective
from megatron_lite.training.run_identity import identify_run
from megatron_lite.training.summary import describe_run
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.inert_keys import point_out_inert_keys, take_inert_keys
from megatron_lite.utils.notices import notice
from megatron_lite.utils.phases import enter_phase


@contextmanager
def open_trainer(
    args: NeoXArgs,
    device: torch.device,
    stop_requested: Callable[[], str | None],
    tokenizer: Tokenizer | None = None,
    is_trial: bool = False,
) -> Iterator[Trainer]:
    """In a trial, such as `verify`'s, the caller decides on the first weights."""
    _point_out_settings(args)
    store = CheckpointStore(args.checkpoint, dist.new_group(backend="gloo", timeout=GROUP_TIMEOUT))
    with ExitStack() as locks, Monitor(args, device, store.take_events) as monitor, store:
        locks.callback(take_inert_keys)  # a start that fails leaves none to the next run in this process
        start = store.find_start()
        job = open_job(args, dist.get_world_size(), start, tokenizer)
        if start is None and not is_trial:
            _point_out_random_weights(args, job.objective)
        enter_phase("waiting for the other ranks' data", bounded=False)
        run = Ranks(dist.group.WORLD).on_first(lambda: identify_run(job.args, start, job.state, locks))
        job.state.run_id, job.state.parent = run.run_id, run.parent
        if run.log_dir != Path(job.args.logging.log_dir):
            job = replace(job, args=job.args.with_keys(log_dir=str(run.log_dir)))

        enter_phase("building the model")
        engine, kernels = assemble(job.args, job.sizes, device, monitor.timers)
        inert = job.corpus.inert_keys() | _inert_on(job, device, engine.dtype)
        point_out_inert_keys(job.args.among_those_set(inert).items())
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
    if args.checkpoint.save is None:
        asked = args.checkpoint.checkpoint_factor or args.checkpoint.extra_save_iters
        advice = "Add --set save=checkpoints --set load=checkpoints"
        notice(f"`save` is not set, so {'NO CHECKPOINT WILL BE KEPT' if asked else 'no checkpoint is kept'}. {advice}")
    for sublayer in args.model.sublayers:
        for message in sublayer.config.notices(args.kernels):
            notice(message)
        if args.layout.context_size > 1 and not sublayer.config.supports_context_parallel:
            notice(
                f"'{sublayer.name}' does not set supports_context_parallel, so each context-parallel rank runs it on "
                "whole sequences. The result is the same, but those layers save no memory or time"
            )
    if (
        args.model.width_multiplier != 1
        and args.optimization.choice.family == "sgd"
        and args.optimization.gradient_clipping
    ):
        notice("clipping makes SGD's steps depend on the width, even under muP. Set gradient_clipping: 0")
    for mixer in args.model.mixers if args.loss.document_masking else ():
        if not mixer.config.masks_documents:
            notice(f"document_masking works in '{mixer.name}' layers only if they stop at context.documents")


def _point_out_random_weights(args: NeoXArgs, objective: Objective) -> None:
    if args.adaptation.freezes:
        notice(f"the run trains only {args.adaptation.what_is_trained()}, of a model with RANDOM weights; see `load`")
    if isinstance(objective, PreferenceObjective) and objective.uses_reference:
        notice("the model and its reference begin from RANDOM weights; see `load` and `finetune`")
    # The config of an imported or averaged model also serves to train that architecture anew, so this is no error.
    origin = Path(args.origin_of("hidden_size") or "")
    if origin.name.startswith(CONFIG_FILE) and steps_in(origin.parent):
        options = shlex.join(["--set", f"load={origin.parent}", "--set", "finetune=true"])
        notice(f"the run starts from RANDOM WEIGHTS, and not from those in {origin.parent}. To use them, add {options}")


def _inert_on(job: Job, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """The keys that this device and this number of ranks leave without effect, whether or not they are set."""
    inert: dict[str, str] = {}
    if device.type == "cpu":
        pinned = (f"zero_optimization.offload_{what}.pin_memory" for what in ("optimizer", "param"))
        inert |= dict.fromkeys(("allow_tf32", *pinned), "the run is on a CPU")
    else:
        inert["force_precision"] = "the run is on a GPU"
    if dtype == torch.float32:
        scaling = (f"fp16.{key}" for key in HalfPrecision.model_fields if key != "enabled")
        others = ("pure_bf16", "kahan_summation", "fp32_allreduce", "data_types.grad_accum_dtype")
        inert |= dict.fromkeys((*scaling, *others, "mamba_selective_fp32_params"), "the run is in fp32")
    if job.sizes.dp_size * job.args.layout.context_size == 1:
        inert.setdefault("fp32_allreduce", "there is only one data-parallel rank")
        zero = job.args.layout.zero_optimization
        if dtype == torch.float32 and zero.stage < 3 and not zero.offloads:
            keys = (f"zero_optimization.{key}" for key in ("stage", *zero.tuning))
            inert |= dict.fromkeys(keys, "there is only one data-parallel rank")
    return inert
