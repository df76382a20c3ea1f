"""Saving, loading and uploading."""

import os
import threading
import time
from unittest.mock import patch

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tests.keys.runs import LOSS, STEPS, names_in, trained
from tests.keys.table import Observation, ShownBy, in_one_run, row


class SlowDisk(LocalFileSystem):
    protocol = "slow"

    def __init__(self, seconds=0, **options):
        super().__init__(**options)
        self.seconds = seconds

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def put_file(self, *arguments, **options):
        time.sleep(self.seconds)
        super().put_file(*arguments, **options)


def leaves_uploads_unfinished(keys):
    fsspec.register_implementation("slow", SlowDisk, clobber=True)
    return "are not yet in" in trained(keys | {"s3_path": f"slow://{os.getcwd()}/remote"}).stderr


def writes_beside_training(keys):
    threads = set()
    with patch.object(os, "fsync", lambda descriptor: threads.add(threading.current_thread())):
        trained(keys)
    return bool(threads - {threading.current_thread()})


SAVED = names_in("saved/global_step*")
UNFINISHED = Observation(leaves_uploads_unfinished)
SAVING = {"save": "saved"}
EACH_STEP = SAVING | {"checkpoint_factor": 1}
RESUMED = SAVING | {"load": "../trunk", "train_iters": 6}
UPLOADING = SAVING | {"s3_path": "slow://remote", "s3_exit_timeout": 0.5}

ROWS = [
    row("save", "saved", SAVED, becomes=["global_step3"]),
    row("checkpoint_factor", 2, SAVED, SAVING, becomes=["global_step2", "global_step3"]),
    row("extra_save_iters", 0, SAVED, SAVING, becomes=["global_step0", "global_step3"]),
    row("checkpoint_scale", "log", names_in("saved/global_step1"), SAVING | {"checkpoint_factor": 2}),
    row("keep_last_n_checkpoints", 2, SAVED, EACH_STEP, becomes=["global_step2", "global_step3"]),
    row("load", None, STEPS, RESUMED, becomes=[1, 2, 3, 4, 5, 6]),
    row("iteration", 2, STEPS, RESUMED, becomes=[3, 4, 5, 6]),
    row("finetune", True, STEPS, RESUMED, becomes=[1, 2, 3, 4, 5, 6]),
    row("no_load_optim", True, LOSS, RESUMED),
    *in_one_run(
        row("no_save_optim", True, names_in("saved/*/optimizer*"), SAVING, becomes=[]),
        row("s3_path", "remote", names_in("remote/saved/global_step*"), SAVING, becomes=["global_step3"]),
    ),
    row("background_save", False, Observation(writes_beside_training), SAVING, becomes=False),
    row("s3_exit_timeout", 0, UNFINISHED, UPLOADING | {"s3_exit_timeout": 600, "s3_options": {"seconds": 0.2}}),
    row("s3_options", {"seconds": 30}, UNFINISHED, UPLOADING | {"s3_exit_timeout": 5}, becomes=True, wide=True),
    ShownBy("s3_chunk_size", "tests/checkpoint/test_remote.py::test_s3_chunk_size_sets_the_parts"),
]
