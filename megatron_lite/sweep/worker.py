"""Train one run of a sweep: `python -m megatron_lite.sweep.worker [INDEX]`, with a line of JSON on stdin.

The configs come on stdin and not from files, so that editing a file cannot change a run that is still waiting, and no
secret in them is written to the sweep's folder. A task of a SLURM array gets INDEX.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.lock import ProcessLock
from megatron_lite.config import NeoXArgs
from megatron_lite.launch import launch
from megatron_lite.monitoring.log_folder import read_record
from megatron_lite.plugins.loading import load_from_parent
from megatron_lite.sweep.results import write_results
from megatron_lite.sweep.state import ENDED, RunFolders, read_state
from megatron_lite.utils.errors import UserError


def main(argv: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback, while the launcher is not yet handling it
    spec = json.loads(sys.stdin.readline())
    task = spec["tasks"][int(argv[0]) if argv else 0]
    folders = RunFolders(Path(spec["folder"]), task["name"])
    if not argv:
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    with folders.output.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)

    lock = ProcessLock(folders.log_dir / ".sweep-lock")
    while not lock.acquire():  # as when the worker of a killed sweep is still saving
        print(f"waiting for {lock.holder()}, which is training this run", file=sys.stderr)
    code = 0 if folders.status == "finished" else _train(folders, task, spec["plugins"])
    lock.release()

    # The command that submitted the array may be gone, so the last task compares the runs.
    if argv and all(RunFolders(folders.sweep, name).status in ENDED for name in read_state(folders.sweep).grid):
        write_results(folders.sweep)
    return code


def _train(folders: RunFolders, task: dict[str, Any], plugins: list[list[str]]) -> int:
    folders.reset_status()
    try:
        load_from_parent(plugins)
        code = launch(lambda: NeoXArgs.from_json(task["config"]), task["nproc"], "megatron_lite.planning.warning:train")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        code = 2
    # run.json alone says `finished` a moment before the last checkpoint is on disk.
    record = read_record(folders.log_dir)
    is_finished = code == 0 and record is not None and record.status == "finished"
    folders.set_status("finished" if is_finished else "stopped" if code in (0, 128 + signal.SIGINT) else "failed")
    return code


def _stop_with_parent() -> None:
    """The pipe closes when the sweep dies. The run then saves and stops."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
