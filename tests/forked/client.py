"""`client.py SOCKET VARIABLES ARGUMENTS` behaves as `python ARGUMENTS`. It imports little, to start at once."""

import json
import os
import signal
import socket
import sys

# Python or a preloaded library reads these once, as it starts.
_READ_AT_STARTUP = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ"),
    *("OMP_", "MKL_", "DNNL_", "ONEDNN_", "ATEN_", "THP_", "TORCH", "PYTORCH_", "TRITON_", "NUMBA_", "LOGLEVEL"),
)
_MAY_DIFFER = (
    "LC_CTYPE",
    "PYTHONUNBUFFERED",
    "NUMBA_NUM_THREADS",
    "TORCH_NCCL_HIGH_PRIORITY",
    "TORCHINDUCTOR_CACHE_DIR",
)
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def startup_variables(environment):
    variables = {
        name: value
        for name, value in environment.items()
        if name.startswith(_READ_AT_STARTUP) and name not in _MAY_DIFFER
    }
    # The launcher puts the package's folder in front, even if it is there already.
    return variables | {"PYTHONPATH": list(dict.fromkeys(environment.get("PYTHONPATH", "").split(os.pathsep)))}


def main(address, servers_variables, *arguments):
    safe_path = arguments[0] == "-P"
    program = arguments[safe_path:]
    has_other_options = program[0].startswith("-") and program[0] not in ("-m", "-c")
    if has_other_options or startup_variables(os.environ) != json.loads(servers_variables):
        os.execv(sys.executable, [sys.executable, *arguments])

    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    socket.send_fds(server, [b"\0"], [0, 1, 2])
    request = {"program": program, "safe_path": safe_path, "environment": dict(os.environ), "cwd": os.getcwd()}
    server.sendall(json.dumps(request).encode() + b"\n")
    for number in _FORWARDED:
        signal.signal(number, lambda number, frame: server.sendall(b"%d\n" % number))
    code = int(server.makefile().readline())
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
