"""The process of one job: `python -m benchmarks.gpu.job MODULE:FUNCTION ARGUMENTS RESULT_FILE`.

The function takes JSON arguments and returns JSON data. A `problem` among them fails the job, and keeps its figures.
"""

import faulthandler
import json
import pkgutil
import sys
import traceback
from pathlib import Path


def wait_for_turn() -> None:
    """A job that needs the GPU to itself starts early, and calls this after its imports. The runner closes stdin."""
    sys.stdin.read()


def main(function: str, arguments: str, result_file: str) -> None:
    faulthandler.enable()
    try:
        result = pkgutil.resolve_name(function)(**json.loads(arguments))
    except Exception as error:
        traceback.print_exc()
        result = {"problem": f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
