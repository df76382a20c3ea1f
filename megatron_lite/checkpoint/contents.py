"""What goes into a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_lite.checkpoint.requirements import plugin_state
from megatron_lite.config.checkpoint_config import keys_that_ran
from megatron_lite.config.stored import storable_config, storable_texts

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.config import NeoXArgs
    from megatron_lite.data import Tokenizer
    from megatron_lite.parallel.sharding import Shape, Shard

WEIGHT = "weight"
EMA = "weight_ema"  # the running average of a weight


class NamedShard(NamedTuple):
    """A shard of the logical tensor `name`. Over all ranks, shards cover each tensor of each kind exactly once."""

    name: str
    kind: str  # WEIGHT, EMA, or an optimizer state such as "exp_avg"
    shape: Shape  # of the whole logical tensor
    shard: Shard

    @property
    def data(self) -> Tensor:
        return self.shard.data


class Description(NamedTuple):
    """All that is not a tensor. The first rank's is the one stored."""

    config: dict[str, Any]  # the resolved flat keys
    config_files: dict[str, str]  # the files' texts, by name
    tokenizer: Tokenizer | None
    state: dict[str, Any]  # the trainer's; its "run_id" tells one run's checkpoints from another's
    keys_that_ran: dict[str, Any] | None = None  # for the config.yml of a run's checkpoint

    @classmethod
    def of_run(cls, args: NeoXArgs, tokenizer: Tokenizer, state: dict[str, Any]) -> Description:
        return cls(
            storable_config(args.resolved()),
            storable_texts(args.config_files),
            tokenizer,
            state | plugin_state(),
            keys_that_ran(args),
        )
