"""Import DeepSpeed, unforked, and adjust the few things in it that its config does not reach."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.parallel.mesh import GROUP_TIMEOUT


@cache
def import_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    with redirect_stdout(io.StringIO()):
        import deepspeed

    logger = logging.getLogger("DeepSpeed")  # it writes to stdout, which is for results
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(os.environ.get("LOGLEVEL", "ERROR").upper())
    # DeepSpeed, and older releases of torch, know these collectives by their old names only.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # With no operation marked as compatible, nothing is probed or compiled.
    vars(deepspeed.ops)["__compatible_ops__"] = _NoOperations()
    # Its own groups, such as a pipeline's, would get torch's default timeout of 10 minutes.
    deepspeed.comm.TorchBackend.new_group = lambda _, ranks: dist.new_group(ranks, timeout=GROUP_TIMEOUT)
    if device_type == "cpu":
        accelerator = deepspeed.accelerator.get_accelerator()
        accelerator.is_fp16_supported = lambda: True
        accelerator.supported_dtypes = lambda: [torch.float32, torch.float16, torch.bfloat16]
    return deepspeed


def point_deepspeed_at(device: torch.device) -> None:
    """DeepSpeed takes the local rank for the GPU's index, in its engines, its pipeline module and ZeRO-3's checks.

    The two differ where a rank sees only some of its node's GPUs.
    """
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # it insists that they agree
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]


class _NoOperations(dict[str, bool]):
    def __missing__(self, name: str) -> bool:
        return False
