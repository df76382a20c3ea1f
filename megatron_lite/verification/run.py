"""What the `verify` verb runs on each rank."""

import gc
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.checkpoint import WEIGHT, Start, peek_start
from megatron_lite.checkpoint.ranks import Ranks
from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import ScheduleConfig
from megatron_lite.data import Tokenizer, load_tokenizer
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.initialization import initial_values
from megatron_lite.monitoring.callbacks import callbacks_suspended
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.job import open_job, with_vocabulary
from megatron_lite.training.resume import check_same_model
from megatron_lite.training.startup import open_trainer
from megatron_lite.training.tensor_sources import state_source
from megatron_lite.training.totals import from_all_ranks
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.phases import enter_phase
from megatron_lite.verification import shards
from megatron_lite.verification.reference import named_layers
from megatron_lite.verification.report import build_report, changes_in_words, report_text
from megatron_lite.verification.resuming import compare_continuations, go_on
from megatron_lite.verification.sizing import Sizing, choose_sizing
from megatron_lite.verification.steps import StepCheck, train_until_update
from megatron_lite.verification.tolerances import judge, precision_of

_WARMUP_STEPS = 10  # so the first updates use a tenth of the peak rate: far above rounding, and still tame
_NOISE = 0.02
_SAMPLES_MEASURED, _FEWEST_TARGETS = 32, 8


def verify(args: NeoXArgs, device: torch.device, steps: int, as_json: bool) -> tuple[bool, str]:
    """Whether all agrees, and the report. `args` are `isolated`."""
    ranks = Ranks(dist.group.WORLD)
    with _scratch_folder(ranks, Path(args.logging.log_dir)) as scratch, callbacks_suspended():
        report = _check(args, device, steps, ranks, scratch)
    return report["agrees"], json.dumps(report, indent=1, allow_nan=False) if as_json else report_text(report)


def _check(args: NeoXArgs, device: torch.device, steps: int, ranks: Ranks, scratch: Path) -> dict[str, Any]:
    enter_phase("sizing the reference", bounded=False)
    tokenizer = load_tokenizer(args.tokenizer, demo=args.data.is_demo)
    args = with_vocabulary(args, tokenizer)
    if base := ranks.on_first(lambda: peek_start(args.checkpoint)):
        args = args.inheriting_from(base.checkpoint.config)
        check_same_model(args, tokenizer, base)
    elif args.checkpoint.load:
        notice(f"there is no checkpoint in {args.checkpoint.load}, so the run would start afresh, as verify does")
    sizing = ranks.on_first(lambda: choose_sizing(args, ranks.size, device))
    if sizing.sizes.seq_length < args.batch.largest(args.batch_sizes(ranks.size)).seq_length:
        shortest = ranks.on_first(lambda: _length_with_targets(_for_a_few_steps(args, steps, scratch), tokenizer))
        if sizing.sizes.seq_length < shortest:
            sizing = ranks.on_first(lambda: choose_sizing(args, ranks.size, device, shortest))
    if shrunk := sizing.changes(args, ranks.size):
        notice(f"so that the reference is quick and fits, verify lowers {changes_in_words(shrunk)}")
    trial = _for_a_few_steps(sizing.apply(args), steps, scratch)
    exact = _without_dropout(trial)

    with _trainer(exact, device, tokenizer) as trainer:
        _set_weights(trainer, args, base, sizing)
        precision = precision_of(args, trainer.engine.dtype, device)
        found, error = StepCheck(trainer, sizing).run(steps)
        expected = None
        if error is None and exact is trial:
            trainer.save()
            expected = go_on(trainer)
    if error is None and exact is not trial:
        with _trainer(trial, device, tokenizer) as trainer:
            _set_weights(trainer, args, base, sizing)
            train_until_update(trainer)
            trainer.save()
            expected = go_on(trainer)._replace(step=steps + 1)
    if expected is not None:
        say("resuming from the checkpoint")
        with _trainer(trial.with_keys(load=trial.checkpoint.save), device, tokenizer) as trainer:
            found += compare_continuations(expected, go_on(trainer))

    found = [each._replace(name=sizing.original_name(each.name)) for own in from_all_ranks(found) for each in own]
    layers = list(named_layers(LanguageModel(Build(args.model))))
    facts = {"steps": steps, "world_size": ranks.size, "precision": precision, "shrunk": shrunk}
    return build_report(judge(found, precision), layers, error, **facts)


@contextmanager
def _scratch_folder(ranks: Ranks, proposed: Path) -> Iterator[Path]:
    """Rank 0's name counts: under srun each rank has made one up. If rank 0 is killed, the supervisor cleans up."""

    def create() -> Path:
        try:
            proposed.mkdir(mode=0o700)
        except OSError as error:
            raise UserError(
                f"verify cannot make its scratch folder {proposed} ({error.strerror}). Set save, beside which it goes"
            ) from None
        return proposed

    def look() -> None:
        with suppress(OSError):
            os.listdir(scratch.parent)  # which refreshes NFS's cache
        if not scratch.is_dir():
            raise UserError(
                f"rank {ranks.rank} cannot see {scratch}, in which verify saves a checkpoint. "
                "Set save to a folder on a file system that all nodes share, beside which it then goes"
            )

    scratch = ranks.on_first(create)
    try:
        ranks.on_each(look, then=lambda _: None)
        yield scratch
    finally:
        if ranks.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _for_a_few_steps(args: NeoXArgs, steps: int, scratch: Path) -> NeoXArgs:
    unset = [*ScheduleConfig.model_fields, *args.run.budget_keys, "load", "iteration", "finetune", "reinitialize"]
    keys = {"train_iters": steps + 1, "lr_decay_style": "constant", "warmup_iters": _WARMUP_STEPS, "log_interval": 1}
    folders = {"log_dir": str(scratch / "logs"), "save": str(scratch / "checkpoints")}
    return args.with_keys(**dict.fromkeys(unset) | keys | folders)


def _length_with_targets(args: NeoXArgs, tokenizer: Tokenizer) -> int:
    """At which half of the first samples still have their prompt and the start of its answer."""
    rows = open_job(args, dist.get_world_size(), None, tokenizer).train.rows(0, _SAMPLES_MEASURED)
    prompts = sorted(int(is_target.argmax()) for is_target in rows.targets >= 0 if is_target.any())
    return prompts[len(prompts) // 2] + _FEWEST_TARGETS if prompts else 0


def _without_dropout(args: NeoXArgs) -> NeoXArgs:
    if not ((keys := args.model.keys_without_dropout()) or args.adaptation.dropout):
        return args
    notice("dropout's masks depend on the layout, so it is off against the reference, and on for the resumed run")
    lora = args.adaptation.lora and args.adaptation.lora.model_dump() | {"dropout": 0.0}
    log_dir, save = (f"{folder}-without-dropout" for folder in (args.logging.log_dir, args.checkpoint.save))
    return args.with_keys(**keys, lora=lora, log_dir=log_dir, save=save)


@contextmanager
def _trainer(args: NeoXArgs, device: torch.device, tokenizer: Tokenizer) -> Iterator[Trainer]:
    """It leaves neither GPU memory nor compiled code to the next one. `tokenizer` has the base's chat template."""
    with open_trainer(args, device, lambda: None, tokenizer, is_trial=True) as trainer:
        yield trainer
    vars(trainer).clear()  # the caller's variable would keep the engine alive
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # NCCL allocates for the next one's groups outside of PyTorch's cache
    if args.kernels.compile:
        torch.compiler.reset()


def _set_weights(trainer: Trainer, args: NeoXArgs, base: Start | None, sizing: Sizing) -> None:
    """Read the base weights, if any. Then add noise to each constant tensor: a zero hides what it is multiplied by."""
    engine = trainer.engine
    enter_phase("loading the weights", bounded=False)
    if base is not None:
        say(f"in place of the new weights, reading those of {base.checkpoint.path}")
        whole = adapt(LanguageModel(Build(args.model)), args.adaptation)
        read = state_source(args, whole, base._replace(weights_only=True), trainer.state)
        engine.load(lambda name, kind, own: read(sizing.original_name(name), kind, own))

    noise = {}
    for name, spec in adapt(LanguageModel(Build(trainer.args.model)), args.adaptation).specs.items():
        values = shards.joined_parameter(engine, name, spec.sharding.shape, shards.master_shards(engine, name))
        if values.amin() == values.amax():
            noise[name] = initial_values(name, values.shape, _draw_noise, args.run.seed)

    def add_noise(name: str, kind: str, own: list[Shard]) -> None:
        for shard in own if kind == WEIGHT and name in noise else ():
            shard.data.add_(noise[name][shard.slices].to(shard.data))

    engine.load(add_noise)
    trainer.take_weights_as_reference()


def _draw_noise(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return values.normal_(0, _NOISE, generator=generator)
