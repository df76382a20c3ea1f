"""Make this very process the only rank of a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megatron_lite.config import NeoXArgs
from megatron_lite.launch.environment import prepare_environment
from megatron_lite.launch.identity import Identity

if TYPE_CHECKING:
    import torch


@contextmanager
def as_only_rank(args: NeoXArgs) -> Iterator["torch.device"]:
    alone, before = Identity(0, 1, 0, 1), dict(os.environ)
    try:
        prepare_environment(alone, args.launch.env)

        import torch.distributed as dist  # which must see the job's `env`

        from megatron_lite.launch.process_group import join_group, leave_group

        try:
            yield join_group(args.launch, alone, dist.HashStore())
        finally:
            leave_group()
    finally:
        os.environ.clear()
        os.environ.update(before)
