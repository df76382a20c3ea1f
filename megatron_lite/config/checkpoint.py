"""When checkpoints are written, where they are kept, and which one a run starts from."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.periods import check_period
from megatron_lite.config.section import ONE_OR_MANY, Count, FilePath, KeyProblem, NonNegative, Positive, Section
from megatron_lite.utils.redaction import holds_credential

MEBIBYTE = 1 << 20


_SAVES = OnlyIf(lambda keys: keys.save, "save is not set")
_UPLOADS = OnlyIf(lambda keys: keys.s3_path, "s3_path is not set")
_LOADS_A_RUN = OnlyIf(
    lambda keys: keys.load and not keys.finetune, "load is not set, or finetune takes only the weights"
)


def _number_or_period(value: float | str) -> float | str:
    with suppress(ValueError):
        value = float(value)
    if isinstance(value, str):
        return check_period(value)
    if not 0 < value < math.inf:
        raise ValueError("it must be above 0")
    return value


class CheckpointConfig(Section):
    save: FilePath | None = None
    """Folder for checkpoints, on a file system that all ranks share. The last step is always saved."""

    load: FilePath | None = None
    """Where to start from: a `save` folder (its newest good step), one step's folder, or an imported model.
    If it holds nothing yet the run starts afresh, so it may equal `save` from the first launch."""

    iteration: Count | None = None
    """Start from this step of `load` instead of its newest.
    When such a run is restarted it resumes its own newest checkpoint in `save`."""

    finetune: bool = False
    """Take only the weights from `load`, and start the optimizer, schedule and data at step 0.
    When such a run is restarted it resumes its own newest checkpoint in `save`."""

    checkpoint_factor: Annotated[float | str, AfterValidator(_number_or_period)] | None = None
    """Save at multiples of this number (`checkpoint_scale: linear`) or at its powers (`log`). With `linear` it may
    also be `N samples`, `N tokens` or `N%` of the run."""

    checkpoint_scale: Annotated[
        Literal["linear", "log"], _SAVES, OnlyIf(lambda keys: keys.checkpoint_factor, "checkpoint_factor is not set")
    ] = "linear"
    """How `checkpoint_factor` spaces the saves."""

    extra_save_iters: Annotated[tuple[Count, ...] | None, ONE_OR_MANY, _SAVES] = None
    """More steps to save; 0 is the state before the first update. These are never pruned."""

    keep_last_n_checkpoints: Annotated[Positive | None, _SAVES] = None
    """After each save, delete all but this many of the newest checkpoints in `save`. By default all are kept."""

    no_load_optim: Annotated[bool, _LOADS_A_RUN] = False
    """Start the optimizer and the learning-rate schedule anew when starting from `load`.
    The step and the data position are kept. A restart of such a run does not do it again."""

    no_save_optim: Annotated[bool, _SAVES] = False
    """Leave the optimizer's moments out of checkpoints. A run resumed from one starts them anew."""

    background_save: Annotated[bool, _SAVES] = True
    """Pause only to copy the state to host memory, and write it while training goes on.
    Turn this off if the hosts have no room for that copy."""

    s3_path: FilePath | None = None
    """Any fsspec URL, such as `s3://bucket/runs`. Checkpoints are also uploaded to `<s3_path>/<last part of save>/`,
    and fetched from there when that copy is the newer one. Credentials come from the environment."""

    s3_chunk_size: Annotated[int, Field(ge=5 * MEBIBYTE, le=5120 * MEBIBYTE), _UPLOADS] = 100 * MEBIBYTE
    """Bytes in each part of an upload to S3, which accepts 5 MiB to 5 GiB."""

    s3_options: Annotated[dict[str, Any] | None, _UPLOADS] = None
    """Options for the fsspec file system, such as `{"endpoint_url": "https://..."}`. Credentials are refused here."""

    s3_exit_timeout: Annotated[NonNegative, _UPLOADS] = 600
    """Seconds that a run waits for unfinished uploads when it ends. The next start uploads what is left."""

    @field_validator("checkpoint_factor", mode="before")
    @classmethod
    def _zero_is_off(cls, value: Any) -> Any:
        return None if value == 0 else value

    @model_validator(mode="after")
    def _check_save_steps(self) -> Self:
        factor = self.checkpoint_factor
        if isinstance(factor, str):
            if self.checkpoint_scale == "log":
                raise KeyProblem(
                    "powers are taken of a plain number; give one", "checkpoint_factor", "checkpoint_scale"
                )
            return self
        if factor is not None and self.checkpoint_scale == "linear" and factor != int(factor):
            raise KeyProblem(
                f"checkpoint_factor must be a whole number of steps, not {factor}. "
                "For saves at its powers, set checkpoint_scale: log",
                "checkpoint_factor",
                "checkpoint_scale",
            )
        if factor is not None and self.checkpoint_scale == "log" and factor <= 1:
            raise KeyProblem(
                "checkpoint_scale: log saves at the powers of checkpoint_factor, so that must be above 1",
                "checkpoint_factor",
                "checkpoint_scale",
            )
        return self

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        for key, folder in (("save", self.save), ("load", self.load)):
            if folder is not None and "://" in folder:
                raise KeyProblem(f"{key} must be a local folder. Give the URL of a remote copy as s3_path", key)
        if self.iteration and self.load is None:
            raise KeyProblem("iteration picks a step of load, which is not set. Set load", "iteration", "load")
        if self.s3_path is not None and self.save is None:
            raise KeyProblem("s3_path keeps a copy of the save folder, which is not set. Set save", "s3_path", "save")
        for key, value in (("s3_path", self.s3_path), ("s3_options", self.s3_options)):
            if holds_credential(value):
                raise KeyProblem(
                    f"{key} seems to hold a credential, and configs get shared. "
                    "Put it in the environment instead (for S3: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)",
                    key,
                )
        return self

    def is_save_step(self, step: int) -> bool:
        """Whether the schedule asks for a checkpoint once `step` updates are done."""
        if step in (self.extra_save_iters or ()):
            return True
        factor = self.checkpoint_factor
        assert not isinstance(factor, str), "a period becomes steps once the length of the run is known"
        if factor is None or step < 1:
            return False
        if self.checkpoint_scale == "linear":
            return step % int(factor) == 0
        power = math.ceil(math.log(step, factor))  # its neighbours too, since the logarithm is rounded
        return any(int(factor**exponent) == step for exponent in (power - 1, power, power + 1))
