"""A stand-in for `python` whose processes are forked from a server that has done the slow imports.

A program still gets its own arguments, environment, working directory, standard streams, signals and exit code, and
the stand-in is its `sys.executable`, so the ranks that it launches are forked too. It has torch loaded from the
start, shares its hash seed with the others, and skips the interpreter's teardown: tests of those need a fresh process.
"""

import atexit
import functools
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.forked.client import startup_variables

ROOT = Path(__file__).resolve().parents[2]
_ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}  # before any test has changed it


@functools.cache
def executable():
    """The stand-in's path. The first call starts the server, which ends with this process."""
    can_fork = sys.platform == "linux" and _ENVIRONMENT.get("OMP_NUM_THREADS") == "1"
    has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    if has_gpu or not can_fork:  # the server sets DeepSpeed up for the CPU
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="forked-"))
    stand_in, address = folder / "python", str(folder / "socket")
    client = [sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py"))]
    client += [address, json.dumps(startup_variables(_ENVIRONMENT))]
    stand_in.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
    stand_in.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.forked.server", str(listener.fileno()), stand_in],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=_ENVIRONMENT,
            cwd=folder,
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    return str(stand_in)
