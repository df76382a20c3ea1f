"""What Triton needs of a machine. It compiles kernels itself, but builds the code that launches them with C tools."""

import importlib.util
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path


@cache
def triton_problem() -> str | None:
    """Why Triton cannot launch a kernel here. It is tried, since its cache may spare it the tools."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed: pip install triton"
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as failure:  # a missing compiler, header and driver each raise another kind
        return missing_build_tool() or f"Triton cannot start: {in_one_line(failure)}"
    return None


def missing_build_tool() -> str | None:
    """Looks where Triton does."""
    if named := os.environ.get("CC"):
        if not shutil.which(named):
            return f"Triton needs a C compiler, and CC names {named}, which is not there: correct or unset CC"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc (apt install build-essential), or name one in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # the first is Debian's
    if not Path(folder := sysconfig.get_path("include", scheme), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python.h, which is not in {folder}: install {package} (in Red Hat's naming, {package}el)"
    return None


def in_one_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {next(iter(str(failure).strip().splitlines()), '')}"
