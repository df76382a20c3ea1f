"""`python -m tests.ranks N module:function JSON` calls the function on N gloo ranks, forked after the slow imports."""

import json
import os
import pkgutil
import sys
import tempfile

import torch
import torch.distributed as dist

from megatron_lite.config import load_config
from megatron_lite.training import train
from megatron_lite.training.engine.deepspeed_patches import import_deepspeed


def train_each(configs):
    for config in configs:
        args = load_config(config)
        args.check_trainable(dist.get_world_size())
        train(args, torch.device("cpu"))


def _live(rank, ranks, meeting_place, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's threads otherwise keep pre-empting each other
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", store=dist.FileStore(meeting_place, ranks), rank=rank, world_size=ranks)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    count, function, arguments = int(sys.argv[1]), pkgutil.resolve_name(sys.argv[2]), json.loads(sys.argv[3])
    import_deepspeed("cpu")
    with tempfile.TemporaryDirectory() as folder:
        job = (count, f"{folder}/store", function, arguments)
        torch.multiprocessing.start_processes(_live, job, count, start_method="fork")
