"""How large a step is, how many there are, and the learning rate at each."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from megatron_lite.config.conditions import EVALUATES, HOLDS_OUT, MAY_RESUME, OnlyIf
from megatron_lite.config.curriculum import Curriculum
from megatron_lite.config.periods import Period, Point, Position, check_rising, parse_period, parse_point
from megatron_lite.config.section import Count, Fraction, KeyProblem, NonNegative, Positive, PositiveOrOff, Section
from megatron_lite.plugins.registry import registered

ENDLESS_STYLES = ("constant", "inverse_sqrt")


class BatchSizes(NamedTuple):
    micro: int
    accumulation: int
    dp_size: int
    """The data-parallel size."""
    seq_length: int

    @property
    def samples(self) -> int:
        return self.micro * self.accumulation * self.dp_size

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_length

    def resized(self, samples: int, seq_length: int) -> "BatchSizes":
        """Another global batch, in micro-batches of as many samples."""
        return self._replace(accumulation=samples // (self.micro * self.dp_size), seq_length=seq_length)

    def steps_in(self, period: int | str, total_steps: int) -> int:
        """A `Period` in whole steps of this size, rounded down."""
        amount, unit = parse_period(period)
        if unit == "%":
            return int(amount * total_steps / 100)
        return int(amount // {"steps": 1, "samples": self.samples, "tokens": self.tokens}[unit])


_VALIDATES = OnlyIf(
    lambda keys: (
        (keys.eval_iters and (keys.valid_sets or keys.has_data("valid")))
        or (keys.eval_tasks and keys.eval_launcher == "inline")
    ),
    "the run has neither validation batches nor inline eval_tasks",
)
_SETS_THE_BATCH = OnlyIf(
    lambda keys: keys.train_batch_size or not keys.is_scheduled_throughout, "batch_size_schedule sets every batch"
)
_DECAYS = OnlyIf(lambda keys: keys.lr_decay_style != "constant", "lr_decay_style is constant")
_READS_LENGTH = OnlyIf(
    lambda keys: keys.lr_decay_style not in ENDLESS_STYLES or (keys.warmup and keys.warmup_iters is None),
    "neither the warm-up nor this lr_decay_style depends on the schedule's length",
)


class BatchConfig(Section):
    seq_length: Positive | None = None
    """The sequence length: tokens in a sample."""

    train_micro_batch_size_per_gpu: Positive | None = None
    """The micro-batch size: samples in one forward pass of one data-parallel rank."""

    gradient_accumulation_steps: Annotated[Positive | None, _SETS_THE_BATCH] = None
    """Micro-batches per optimizer step. By default 1, or what the other two sizes imply. Also spelled `gas`."""

    train_batch_size: Positive | None = None
    """The global batch size, in samples. Set it, and a run means the same on any number of GPUs."""

    batch_size_schedule: tuple[tuple[Point, Positive], ...] = ()
    """`[[STEP, GLOBAL_BATCH], ...]`: the global batch from each of those steps on. In place of a step, `N tokens` or
    `N samples` means the first step after so many. Earlier steps, and validations, keep `train_batch_size`."""

    curriculum_learning: Curriculum | None = None
    """Train on the first tokens of each sample, more of them as the run goes on, and drop the rest."""

    eval_micro_batch_size: Annotated[Positive | None, EVALUATES, HOLDS_OUT] = None
    """Samples in one forward pass of a validation or test, which reads the same batches whatever this is. It must
    divide each data-parallel rank's part of a batch. By default as in training."""

    @property
    def is_given(self) -> bool:
        return bool(self.seq_length and (self.global_batch or self.train_micro_batch_size_per_gpu))

    @property
    def is_scheduled(self) -> bool:
        return bool(self.batch_size_schedule or self.curriculum_learning)

    @property
    def is_scheduled_throughout(self) -> bool:
        """Whether `batch_size_schedule` begins at the first step."""
        return self._entries_reached({"steps": 1, "samples": 0, "tokens": 0}) > 0

    @property
    def global_batch(self) -> int | None:
        """That of a step outside any schedule, such as a validation's. None if it depends on the number of ranks."""
        return self.train_batch_size or (self.batch_size_schedule[-1][1] if self.is_scheduled_throughout else None)

    @property
    def lengths(self) -> list[int]:
        """`seq_length`, and enough of a curriculum's lengths that a number which divides these divides them all."""
        assert self.seq_length is not None
        curriculum = self.curriculum_learning
        return [self.seq_length, *sorted(curriculum.lengths(self.seq_length) - {self.seq_length} if curriculum else ())]

    def phase(self, position: Position) -> tuple[int, int]:
        """It rises whenever a schedule changes the size of a step."""
        curriculum = self.curriculum_learning
        return self._entries_reached(position), curriculum.phase(position) if curriculum else 0

    def scheduled(self, sizes: BatchSizes, position: Position) -> BatchSizes:
        """What the schedules make of `sizes` at that step."""
        reached, curriculum = self._entries_reached(position), self.curriculum_learning
        samples = self.batch_size_schedule[reached - 1][1] if reached else sizes.samples
        return sizes.resized(samples, min(sizes.seq_length, curriculum.length(position) if curriculum else 2**63))

    def largest(self, sizes: BatchSizes) -> BatchSizes:
        """The largest global batch that is trained on."""
        batches = [samples for _, samples in self.batch_size_schedule]
        return sizes.resized(max([*batches, 0 if self.is_scheduled_throughout else sizes.samples]), sizes.seq_length)

    def micro_batch_sizes(self, sizes: BatchSizes) -> list[int]:
        """Those that divide each rank's part of every global batch, from the largest down."""
        share = math.gcd(sizes.samples, *(samples for _, samples in self.batch_size_schedule)) // sizes.dp_size
        low = [size for size in range(1, math.isqrt(share) + 1) if share % size == 0]
        return sorted({*low, *(share // size for size in low)}, reverse=True)

    def sizes(self, dp_size: int) -> BatchSizes:
        """Before any schedule. The micro-batch is that of every step."""
        sizes = self._own_sizes(dp_size)
        for point, samples in self.batch_size_schedule:
            if self.train_micro_batch_size_per_gpu is None and samples % dp_size == 0:
                micro = math.gcd(sizes.micro, samples // dp_size)
                sizes = sizes._replace(micro=micro).resized(sizes.samples, sizes.seq_length)
            self._check_entry(point, samples, sizes.micro, dp_size)
        return sizes

    def _check_entry(self, point: int | str, samples: int, micro: int, dp_size: int) -> None:
        if samples % (micro * dp_size):
            remedy = "use fewer data-parallel ranks" if samples % dp_size else "lower the micro-batch size"
            raise KeyProblem(
                f"the batch of {samples:,} from {'step ' * isinstance(point, int)}{point} is no multiple of a "
                f"micro-batch of {micro} x data-parallel size {dp_size}; change it, or {remedy}",
                *("batch_size_schedule", "train_micro_batch_size_per_gpu"),
            )

    def _entries_reached(self, position: Position) -> int:
        points = (parse_point(point) for point, _ in self.batch_size_schedule)
        return sum(position[unit] >= value for value, unit in points)

    def _own_sizes(self, dp_size: int) -> BatchSizes:
        micro, steps, total = self.train_micro_batch_size_per_gpu, self.gradient_accumulation_steps, self.global_batch
        if total and not self.train_batch_size:
            steps = None
            self._check_entry(*self.batch_size_schedule[-1], micro or 1, dp_size)
        if self.seq_length is None:
            raise KeyProblem("it is not set; give the number of tokens in a sample", "seq_length")
        if micro is None and total is None:
            raise KeyProblem("no batch size is set; give one", "train_micro_batch_size_per_gpu", "train_batch_size")
        if total is None:
            return BatchSizes(micro or 1, steps or 1, dp_size, self.seq_length)
        micro = micro or max(1, total // dp_size // (steps or 1))
        sizes = BatchSizes(micro, steps or max(1, total // dp_size // micro), dp_size, self.seq_length)
        if sizes.samples != total:
            raise KeyProblem(
                f"train_batch_size is {total}, but a micro-batch of {sizes.micro} x {sizes.accumulation} accumulation "
                f"steps x data-parallel size {dp_size} makes {sizes.samples}; change one of them",
                "train_batch_size",
                "train_micro_batch_size_per_gpu",
                "gradient_accumulation_steps",
            )
        return sizes

    def eval_sizes(self, sizes: BatchSizes) -> BatchSizes:
        """The same global batch, in the micro-batches of a validation."""
        share, micro = sizes.micro * sizes.accumulation, self.eval_micro_batch_size or sizes.micro
        micro = min(micro, share)
        if share % micro:
            raise KeyProblem(
                f"it must divide the {share} samples of a batch on each data-parallel rank", "eval_micro_batch_size"
            )
        return sizes._replace(micro=micro, accumulation=share // micro)

    @field_validator("batch_size_schedule", mode="before")
    @classmethod
    def _check_pairs(cls, entries: Any) -> Any:
        rows = entries if isinstance(entries, list | tuple) else [entries]
        if not all(isinstance(each, list | tuple) and len(each) == 2 for each in rows):
            raise ValueError("give a list of [STEP, GLOBAL_BATCH] pairs, such as [[1, 256], [1000, 512]]")
        return entries

    @field_validator("batch_size_schedule")
    @classmethod
    def _check_order(cls, entries: tuple[tuple[int | str, int], ...]) -> tuple[tuple[int | str, int], ...]:
        points = [point for point, _ in entries]
        if 0 in points[1:] or 1 in points[1:]:
            raise ValueError("0 and 1 both mean the first step, so only the first entry can begin there")
        check_rising(points[1:] if points[:1] in ([0], [1]) else points)  # the start is the same in every unit
        return entries

    @field_validator("curriculum_learning", mode="wrap")
    @classmethod
    def _read_as_off(cls, keys: Any, check: ValidatorFunctionWrapHandler) -> Any:
        """A curriculum that is not enabled may lack its other keys."""
        if keys in ({}, False) or (isinstance(keys, dict) and keys.get("enabled") is False):
            return None
        return curriculum if (curriculum := check(keys)) and curriculum.enabled else None


class RunConfig(Section):
    train_iters: Count | None = None
    """The length of the run in steps. Give this, or one of the next three."""

    train_tokens: Positive | None = None
    """The length of the run in tokens, rounded down to whole steps. It holds across a change of batch size."""

    train_epochs: Annotated[float, Field(gt=0)] | None = None
    """The length of the run in passes over the training data."""

    chinchilla_multiple: Annotated[float, Field(gt=0)] | None = None
    """The length of the run as a multiple of 20 tokens per parameter. Of experts, only the active ones count."""

    exit_interval: PositiveOrOff = None
    """Save and leave at every multiple of this many steps."""

    eval_interval: Annotated[Period, _VALIDATES] = 1000
    """Steps between validations. Like every period it may also be `N samples`, `N tokens` or `N%` of the run.
    With 0, only the last step is validated."""

    eval_iters: Annotated[Count, HOLDS_OUT] = 100
    """Global batches in one validation or test. `valid_sets` are read whole, but 0 turns them off too."""

    eval_at_start: Annotated[bool, _VALIDATES] = False
    """Also validate before the first step. With `train_iters: 0` that is all the run does."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1234
    """Seeds the weights, the data order and dropout."""

    init_seed: Count | None = None
    """A separate seed for the weights."""

    gc_interval: PositiveOrOff = None
    """Run Python's garbage collector only every so many steps, on all ranks at once, so that none waits for another."""

    @property
    def budget_keys(self) -> list[str]:
        keys = ("train_iters", "train_tokens", "train_epochs", "chinchilla_multiple")
        return [key for key in keys if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        if len(self.budget_keys) > 1:
            raise KeyProblem("each of them sets the length of the run; keep one", *self.budget_keys)
        return self


class ScheduleConfig(Section):
    lr_decay_style: Literal["constant", "linear", "cosine", "exponential", "inverse_sqrt", "wsd", "infinite"] = "linear"
    """The shape of the learning rate after warm-up. `wsd` holds the peak, then anneals. `infinite` falls along a
    cosine to `lr_plateau`, holds it, then anneals geometrically. A plugin can add other styles."""

    min_lr: Annotated[NonNegative, _DECAYS] = 0.0
    """The floor of the learning rate."""

    warmup: Annotated[Fraction, OnlyIf(lambda keys: keys.warmup_iters is None, "warmup_iters is set")] = 0.01
    """The linear warm-up, as a fraction of the schedule."""

    warmup_iters: Period | None = None
    """The warm-up in steps, in place of `warmup`."""

    warmup_from_zero: Annotated[bool, OnlyIf(lambda keys: keys.warms_up, "there is no warm-up")] = False
    """The first update has learning rate 0, as in GPT-NeoX before May 2026. Otherwise it has the second one's."""

    lr_decay_iters: Annotated[Period | None, _READS_LENGTH] = None
    """The length of the schedule, warm-up included. By default the length of the run."""

    lr_decay_fraction: Annotated[Annotated[float, Field(gt=0, le=1)] | None, _READS_LENGTH] = None
    """The length of the schedule as a fraction of the run."""

    lr_anneal_iters: Period | None = None
    """`wsd` and `infinite`: the length of the last phase. A checkpoint is kept where it begins."""

    lr_plateau: Annotated[float, Field(gt=0)] | None = None
    """`infinite`: the rate that is held."""

    lr_cooldown_iters: Period | None = None
    """`infinite`: the length of the fall from the peak to `lr_plateau`."""

    override_lr_scheduler: Annotated[bool, MAY_RESUME] = False
    """On resuming, follow the config's schedule even though the checkpoint's differs."""

    use_checkpoint_lr_scheduler: Annotated[bool, MAY_RESUME] = False
    """On resuming, follow the checkpoint's schedule even though the config's differs, also with `no_load_optim`."""

    @property
    def warms_up(self) -> bool:
        return bool(self.warmup if self.warmup_iters is None else parse_period(self.warmup_iters)[0])

    @field_validator("lr_decay_style", mode="wrap")
    @classmethod
    def _allow_plugins(cls, style: Any, built_in: ValidatorFunctionWrapHandler) -> Any:
        if str(style).lower() in registered("schedule"):
            return str(style).lower()
        try:
            return built_in(style)
        except ValidationError as error:
            known = ", ".join(
                [*map(repr, registered("schedule")), error.errors()[0].get("ctx", {}).get("expected", "")]
            )
            raise ValueError(f"should be {known}, not {style!r:.60}. For one of your own, add --plugin") from None

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        rivals: list[tuple[str, str]] = [
            ("override_lr_scheduler", "use_checkpoint_lr_scheduler"),
            ("lr_decay_iters", "lr_decay_fraction"),
            ("warmup", "warmup_iters"),
        ]
        for keys in rivals:
            values = [getattr(self, key) for key in keys]
            if values[0] != 0 and all(value != self.default_of(key) for key, value in zip(keys, values, strict=True)):
                raise KeyProblem("they contradict each other; keep one", *keys)
        users: dict[str, Any] = {
            "lr_anneal_iters": ("wsd", "infinite"),
            "lr_plateau": ("infinite",),
            "lr_cooldown_iters": ("infinite",),
        }
        for key, styles in users.items():
            if (getattr(self, key) is not None) != (self.lr_decay_style in styles):
                raise KeyProblem(f"{key} goes with {' and '.join(styles)}, which need it", key, "lr_decay_style")
        if self.lr_decay_style == "infinite" and self.min_lr == 0:
            raise KeyProblem("geometric annealing never reaches 0; set min_lr", "min_lr", "lr_decay_style")
        return self
