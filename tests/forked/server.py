"""`python -m tests.forked.server LISTENER STAND_IN` forks a program for each client, until its stdin is closed."""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress

PRELOADED = (
    *("deepspeed.runtime.engine", "deepspeed.runtime.pipe.engine", "deepspeed.runtime.zero.stage3"),
    *("megatron_lite.training", "pytest"),
)


def preload():
    gc.disable()
    import torch

    from megatron_lite import build_model, load_config
    from megatron_lite.training.engine.deepspeed_patches import import_deepspeed
    from megatron_lite.utils.notices import forget_notices
    from tests.support import write_config

    import_deepspeed("cpu")
    for name in PRELOADED:
        importlib.import_module(name)
    # A first pass imports Dynamo and Numba, and loads the kernels that most tests need.
    build_model(load_config(write_config(os.getcwd())))(torch.zeros(2, 16, dtype=torch.long)).sum().backward()
    forget_notices()
    gc.freeze()
    gc.enable()
    assert len(os.listdir("/proc/self/task")) == 1, "a process with threads cannot be forked safely"


def serve(listener):
    events = select.poll()  # select() refuses descriptors above 1023
    events.register(sys.stdin, select.POLLIN)
    events.register(listener, select.POLLIN)
    while sys.stdin.fileno() not in dict(events.poll()):
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            try:
                supervise(client)
            except Exception:
                traceback.print_exc()
            os._exit(0)
        client.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    with suppress(ChildProcessError):  # so that `time` counts them
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def supervise(client):
    """Run one program, pass it the client's signals, and report how it ended. It does not outlive the client."""
    streams = socket.recv_fds(client, 1, 3)[1]
    lines = client.makefile()
    request = json.loads(lines.readline())
    if (pid := os.fork()) == 0:
        os.setpgid(0, 0)
        lines.close()
        client.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os._exit(run(**request))
    for stream in streams:
        os.close(stream)

    def pass_on_signals():
        with suppress(OSError):
            for line in lines:
                os.kill(pid, int(line))
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=pass_on_signals, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(BrokenPipeError):
        client.sendall(b"%d\n" % code)


def run(program, safe_path, environment, cwd):
    import numpy as np
    import torch

    from megatron_lite.utils.phases import enter_phase

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment | {"DS_ACCELERATOR": "cpu"})
    sys.stdout.reconfigure(line_buffering=bool(environment.get("PYTHONUNBUFFERED")))
    tempfile.tempdir = None
    np.random.seed()  # or a run that forgot its seed would repeat all the same
    torch.default_generator.seed()
    enter_phase("starting")
    code = 0
    try:
        execute(program, safe_path)
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException:
        code = traceback.format_exc().rstrip()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def execute(program, safe_path):
    if not safe_path:
        folders = {"-m": os.getcwd(), "-c": ""}
        sys.path.insert(0, folders.get(program[0], os.path.dirname(os.path.abspath(program[0]))))
    main = sys.modules["__main__"] = type(sys)("__main__")
    match program:
        case "-m", module, *arguments:
            sys.argv = ["-m", *arguments]
            runpy._run_module_as_main(module)
        case "-c", source, *arguments:
            sys.argv = ["-c", *arguments]
            exec(source, vars(main))
        case _:
            sys.argv = program
            runpy.run_path(program[0], run_name="__main__")


if __name__ == "__main__":
    _this_module = sys.modules["__main__"]  # kept alive, since each program takes its place
    preload()
    sys.executable = sys.argv[2]
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
