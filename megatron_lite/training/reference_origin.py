"""Which weights a preference run began from. Its checkpoints keep this, since those weights are its reference."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from megatron_lite.checkpoint import Checkpoint, Start
from megatron_lite.checkpoint.folder import step_name
from megatron_lite.config import NeoXArgs
from megatron_lite.data.fingerprints import digest_of
from megatron_lite.utils.errors import CheckpointError


class ReferenceOrigin(BaseModel, frozen=True):
    version: Literal[1] = 1
    checkpoint: str | None
    """One step's folder. None if the weights were drawn from the seed."""
    step: int
    checksum: str
    seed: int
    reinitialize: tuple[str, ...]

    @classmethod
    def of(cls, args: NeoXArgs, base: Checkpoint | None) -> Self:
        return cls(
            checkpoint=base and os.path.abspath(base.path),
            step=base.step if base else 0,
            checksum=_checksum(base) if base else "",
            seed=args.run.seed if args.run.init_seed is None else args.run.init_seed,
            reinitialize=args.model.reinitialize,
        )

    def __str__(self) -> str:
        return self.checkpoint or f"new weights from the seed {self.seed}"

    def as_begun(self, args: NeoXArgs) -> NeoXArgs:
        """With the keys that decided the first weights, which a resume is free to change."""
        return args.with_keys(init_seed=self.seed, reinitialize=self.reinitialize, finetune=True)

    def find(self, args: NeoXArgs) -> Start | None:
        """Where it was, or where `load` now points. It is known by its contents."""
        if self.checkpoint is None:
            return None
        if found := next((each for each in self._candidates(args) if _checksum(each) == self.checksum), None):
            return Start(found, weights_only=True)
        fate = "holds other weights now" if os.path.exists(self.checkpoint) else "is gone"
        raise CheckpointError(
            f"The reference model of this run is {self.checkpoint}, which {fate}, and the cache lacks some of its "
            "log-probabilities. Put it back, or set load to where it is now, with finetune: true and the same save: "
            "the run then resumes from save. To begin a new stage with the trained weights as the reference, set "
            "load to this run's save, with finetune: true and another save."
        )

    def _candidates(self, args: NeoXArgs) -> Iterator[Checkpoint]:
        load = args.checkpoint.load
        for path in filter(None, (self.checkpoint, load and Path(load, step_name(self.step)), load)):
            try:
                yield Checkpoint.open(path)
            except CheckpointError:
                continue


def _checksum(checkpoint: Checkpoint) -> str:
    return digest_of({name: file.checksum for name, file in checkpoint.manifest.files.items()})
