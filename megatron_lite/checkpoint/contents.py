"""What goes into a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from megatron_lite.data import Tokenizer
    from megatron_lite.parallel.sharding import Block, Shape

WEIGHT = "weight"


class Piece(NamedTuple):
    """A block of the logical tensor `name`. Over all ranks, pieces cover each tensor of each kind exactly once."""

    name: str
    kind: str  # WEIGHT, or an optimizer state such as "exp_avg"
    shape: Shape  # of the whole logical tensor
    block: Block


class Description(NamedTuple):
    """All that is not a tensor. The first rank's is the one stored."""

    config: dict[str, Any]  # the resolved flat keys
    config_files: dict[str, str]  # the original texts, by name
    tokenizer: Tokenizer | None
    state: dict[str, Any]  # the trainer's; its "run_id" tells one run's checkpoints from another's
