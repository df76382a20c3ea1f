"""The checkpoint format and its storage. Importing this package does not import torch."""

from megatron_lite.checkpoint.contents import EMA, WEIGHT, Description, NamedShard
from megatron_lite.checkpoint.reader import Checkpoint
from megatron_lite.checkpoint.start import Start, peek_start
from megatron_lite.checkpoint.store import CheckpointStore
from megatron_lite.checkpoint.writer import write_checkpoint

__all__ = [
    "EMA",
    "WEIGHT",
    "Checkpoint",
    "CheckpointStore",
    "Description",
    "NamedShard",
    "Start",
    "peek_start",
    "write_checkpoint",
]
