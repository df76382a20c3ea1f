"""Work out what a config asks for, without building a model: the vocabulary, the length of the run, its samples."""

import math
from dataclasses import dataclass
from fnmatch import filter as matching
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import Start, peek_start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.layers.shared import round_up
from megatron_lite.config.limits import check_run_length
from megatron_lite.config.periods import Amount
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.config.section import KeyProblem
from megatron_lite.data import Corpus, FixedSet, SampleStream, Tokenizer, load_tokenizer, open_corpus
from megatron_lite.data.targets import mask_targets
from megatron_lite.model import Build, LanguageModel
from megatron_lite.training.changes import point_out_held_out_data, point_out_other_sets
from megatron_lite.training.conversations import with_conversations
from megatron_lite.training.objectives import Objective, build_objective
from megatron_lite.training.optim.schedules import schedule_for
from megatron_lite.training.preferences import record_reference, with_packed_examples
from megatron_lite.training.progress import BatchHistory, Budget, Interval
from megatron_lite.training.resume import Permissions, check_same_model, resumed_state
from megatron_lite.training.state import ReadingOrder, TrainState
from megatron_lite.utils.errors import ConfigError, DataError
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.redaction import redact_data

TOKENS_PER_PARAMETER = 20
_SAMPLES_SEARCHED_FOR_A_TARGET = 10_000


@dataclass(frozen=True)
class Job:
    args: NeoXArgs
    """With `padded_vocab_size` filled in."""
    tokenizer: Tokenizer
    objective: Objective
    corpus: Corpus
    sizes: BatchSizes
    """Of a validation, and of a step unless a schedule changes them."""
    budget: Budget
    validations: Interval
    state: TrainState
    """Where the run stands as it starts."""
    train: SampleStream
    valid: SampleStream | None
    test: SampleStream | None
    valid_sets: dict[str, FixedSet]

    @property
    def total_steps(self) -> int:
        return self.budget.steps

    def is_save_step(self, step: int) -> bool:
        config = self.args.checkpoint
        if not isinstance(config.checkpoint_factor, str):
            return config.is_save_step(step)
        return self._saves.is_due(step) or step in (config.extra_save_iters or ())

    def is_validation_step(self, step: int) -> bool:
        return step >= self.total_steps or (self.validations.is_due(step) if step else self.args.run.eval_at_start)

    @cached_property
    def _saves(self) -> Interval:
        return _interval(self.args, self.budget, str(self.args.checkpoint.checkpoint_factor))


def open_job(args: NeoXArgs, world_size: int, start: Start | None, tokenizer: Tokenizer | None = None) -> Job:
    """Opens the data, building any cache that is missing. A given `tokenizer` takes the place of the config's."""
    tokenizer = tokenizer or load_tokenizer(args.tokenizer, demo=args.data.is_demo)
    args = with_vocabulary(args, tokenizer)
    _check_names(args)
    if start is not None:
        args = args.inheriting_from(start.checkpoint.config)
        check_same_model(args, tokenizer, start)
    sizes, run = args.batch_sizes(world_size), args.run
    corpus = open_corpus(
        args.data,
        tokenizer,
        seq_length=sizes.seq_length,
        vocab_size=args.model.vocab_size,
        seed=run.seed,
        validates=run.eval_iters > 0,
        examples=args.loss.examples,
    )
    args = with_conversations(with_packed_examples(args), corpus, tokenizer, world_size)
    objective = build_objective(args)
    budget_under, permissions = partial(budget_of, args, corpus), Permissions()
    described = redact_data(corpus.describe())
    held_out = {split: described[split] for split in ("valid", "test")}
    held_out |= {f"valid_sets/{name}": [each] for name, each in described.get("valid_sets", {}).items()}
    if start is None or start.weights_only:
        order = ReadingOrder.from_the_start(sizes, args.batch)
        schedule, optimizer = schedule_for(args, budget_under(order.batches)), args.optimization.choice.family
        state = TrainState(schedule=schedule, optimizer=optimizer, world_size=world_size, order=order)
    else:
        state = resumed_state(args, start, sizes, budget_under, permissions)
        if run.eval_iters:
            point_out_held_out_data(args, start, state, held_out)
            point_out_other_sets(state, held_out)
    record_reference(args, objective, start, state)
    state.world_size = world_size
    if run.eval_iters or state.held_out is None:
        state.held_out = held_out
    budget = budget_under(state.order.batches)
    with args.explaining():
        check_run_length(run, sizes, budget.steps)
    _check_steps_are_left(args, start, state.step, budget)

    samples = state.order.first_sample(max(budget.steps, state.step) + 1)
    with permissions.collecting():
        train = training_stream(args, corpus, state.order, samples, state.stream)
    permissions.require()
    for number, step in enumerate(stage_steps(args, state.order), 1):
        if step > budget.steps:
            notice(
                f"stage {number} of data_stages would begin at step {step:,}, after the run's {budget.steps:,} steps"
            )
    if state.stream is not None and train.start != state.stream["start"]:
        state.mark_change()
    if state.step < budget.steps and not args.loss.examples:  # those without a target are left out
        _check_some_target(args, train, samples, tokenizer.eod_id)

    validations = _interval(args, budget, run.eval_interval or "100%")
    validated = validated_before(args, sizes, validations, budget.steps + 1) + sizes.samples * run.eval_iters
    valid = corpus.stream("valid", validated) if run.eval_iters else None
    test = corpus.stream("test", run.eval_iters * sizes.samples) if run.eval_iters else None
    sets = corpus.fixed_sets(args.loss.document_masking)
    return Job(args, tokenizer, objective, corpus, sizes, budget, validations, state, train, valid, test, sets)


def prepare(args: NeoXArgs, world_size: int) -> None:
    job = open_job(args, world_size, peek_start(args.checkpoint))
    say(f"The caches are ready: {job.train.describe()}")


def validated_before(args: NeoXArgs, sizes: BatchSizes, validations: Interval, step: int) -> int:
    """The samples that validations have read before that step's. Their batch does not follow a schedule."""
    if args.batch.batch_size_schedule:
        return validations.count(max(0, step - 1)) * sizes.samples * args.run.eval_iters
    return validations.samples_before(step) * args.run.eval_iters


def stage_steps(args: NeoXArgs, order: ReadingOrder) -> list[int]:
    """The first step of each of `data_stages`."""
    steps = [
        stage.from_step or math.ceil(order.batches.steps_for(Amount(stage.from_tokens or 0, "tokens"))) + 1
        for stage in args.data.data_stages
    ]
    for number, (earlier, step) in enumerate(pairwise(steps), 2):
        if step <= earlier:
            with args.explaining():
                raise KeyProblem(
                    f"stage {number} begins at step {step:,}, and the one before it at step {earlier:,}. "
                    "Each needs at least one step; put them in order",
                    "data_stages",
                )
    return steps


def stage_starts(args: NeoXArgs, order: ReadingOrder) -> list[int]:
    return [order.first_sample(step) for step in stage_steps(args, order)]


def training_stream(
    args: NeoXArgs, corpus: Corpus, order: ReadingOrder, samples: int, resume: dict[str, Any] | None
) -> SampleStream:
    by_epochs = args.run.train_epochs is not None
    stream = corpus.stream("train", max(1, samples), resume, by_epochs, stage_starts(args, order))
    if stream is None:
        raise DataError("There is no training data. Set train_data_paths, or give `split` a share for training.")
    return stream


def with_vocabulary(args: NeoXArgs, tokenizer: Tokenizer) -> NeoXArgs:
    model = args.model
    if model.padded_vocab_size is None:
        return args.with_keys(padded_vocab_size=round_up(tokenizer.vocab_size, model.make_vocab_size_divisible_by))
    if model.padded_vocab_size < tokenizer.vocab_size:
        with args.explaining():
            raise KeyProblem(f"the tokenizer has {tokenizer.vocab_size:,} ids; raise it to that", "padded_vocab_size")
    return args


def budget_of(args: NeoXArgs, corpus: Corpus | None, batches: BatchHistory) -> Budget:
    """Only a length in epochs needs the corpus."""
    run = args.run
    if run.train_epochs is not None:
        assert corpus is not None and args.batch.seq_length is not None
        amount = Amount(int(run.train_epochs * corpus.epoch_samples()), "samples")
        # These packings' samples depend on seq_length.
        if args.data.pack_impl in ("packed", "pack_until_overflow", "best_fit") and not args.loss.examples:
            amount = Amount(amount.value * args.batch.seq_length, "tokens")
    elif run.chinchilla_multiple is not None:
        parameters = LanguageModel(Build(args.model.with_keys(mtp_heads=0))).active_parameter_count
        amount = Amount(int(run.chinchilla_multiple * TOKENS_PER_PARAMETER * parameters), "tokens")
    else:
        amount = Amount(run.train_tokens, "tokens") if run.train_tokens else Amount(run.train_iters or 0, "steps")
    counted = batches if run.train_epochs is None else batches.as_read()  # a pass also goes over what is dropped
    return Budget(int(counted.steps_for(amount)), amount.unit, batches)


def _interval(args: NeoXArgs, budget: Budget, period: int | str) -> Interval:
    return Interval(budget.resolve(period), budget.batches, args.batch.is_scheduled)


def _check_steps_are_left(args: NeoXArgs, start: Start | None, step: int, budget: Budget) -> None:
    config, key = args.checkpoint, args.run.budget_keys[0]
    if args.run.train_iters == 0:
        if start is None and config.load is not None and config.load != config.save:
            raise ConfigError(
                f"train_iters is 0, and there is no checkpoint in {config.load} to evaluate. Check `load`."
            )
    elif budget.steps == 0:
        size = budget.batches.sizes[0]
        with args.explaining():
            raise KeyProblem(
                f"this is less than one step of {size.samples:,} samples ({size.tokens:,} tokens), so nothing would be "
                "trained; raise it, or lower the batch size",
                key,
            )
    elif start is not None and step >= budget.steps:
        problem = f"{key} ends the run at step {budget.steps:,}, and {start.checkpoint.path} is at step {step:,}"
        if (
            step > budget.steps
            and config.save
            and Path(config.save).resolve() != start.checkpoint.path.parent.resolve()
        ):
            raise ConfigError(
                f"{problem}, so nothing would be trained or saved. {key} counts from the run's first step: raise it, "
                "or set finetune: true to begin at step 0."
            )
        notice(f"nothing is left to train: {problem}")


def _check_some_target(args: NeoXArgs, train: SampleStream, samples: int, eod_id: int) -> None:
    end = min(samples, train.start + _SAMPLES_SEARCHED_FOR_A_TARGET)
    for sample in range(train.start, end):
        rows = train.rows(sample, 1)
        mask_targets(rows.tokens[:, :-1], rows.targets, args.loss, eod_id)
        if (rows.targets >= 0).any():
            return
    raise DataError(
        f"Every target is masked in the first {end - train.start:,} of the run's {train.describe()}, so nothing would "
        "be learned. Check the data's labels, masked_target_ids and eod_mask_loss. If a long prompt fills each sample, "
        "raise seq_length."
    )


def _check_names(args: NeoXArgs) -> None:
    names = LanguageModel(Build(args.model)).specs if args.model.reinitialize else {}
    with args.explaining():
        for pattern in args.model.reinitialize:
            if not matching(names, pattern):
                examples = ", ".join(list(names)[:5])
                raise KeyProblem(f"'{pattern}' matches no parameter; their names are like {examples}", "reinitialize")
        if any(token >= args.model.vocab_size for token in args.loss.masked_target_ids):
            raise KeyProblem(f"the vocabulary has only {args.model.vocab_size:,} ids", "masked_target_ids")
