"""Compile a kernel for its arguments' types, keep the result on disk, and run it on PyTorch's own threads.

Numba's `parallel=True` would bring a second pool, whose idle threads spin on the cores that PyTorch's need.
"""

import ctypes
import functools
import hashlib
import inspect
import math
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from megatron_lite.kernels.simd.functions import inlined
from megatron_lite.kernels.simd.vectors import LANES
from megatron_lite.kernels.simd.views import ViewType
from megatron_lite.utils.files import cache_folder
from megatron_lite.utils.notices import notice

_VECTOR_BYTES = 4 * LANES


class Scratch:
    """An argument that the kernel sees as an uninitialised array of vectors, private to its thread."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape


class ParallelKernel:
    """Decorates `body(task, *arguments)`. Calling `kernel(tasks, *arguments)` runs it for each task in any order.

    Arguments are CPU tensors, `Scratch`, ints and floats. A tensor of no more than one element a row may have any
    last stride; others must have 1.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, tasks: int, *arguments: Tensor | Scratch | int | float) -> None:
        if tasks == 0:
            return
        workers = min(tasks, torch.get_num_threads())
        scratch_vectors = sum(math.prod(each.shape) for each in arguments if isinstance(each, Scratch))
        scratch = torch.empty(workers, scratch_vectors * _VECTOR_BYTES, dtype=torch.uint8, device="cpu")
        words, kinds = [tasks, workers, scratch_vectors * _VECTOR_BYTES], []
        free = scratch.data_ptr()
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not argument.is_cpu or (argument.stride(-1) != 1 and argument.shape[-1] > 1):
                    raise ValueError("a CPU kernel takes only CPU tensors whose last stride is 1")
                kinds.append((str(argument.dtype).removeprefix("torch."), argument.ndim))
                words += [argument.data_ptr(), *argument.shape, *argument.stride()]
            elif isinstance(argument, Scratch):
                shape = argument.shape
                kinds.append(("vector", len(shape)))
                words += [free, *shape, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))]
                free += math.prod(shape) * _VECTOR_BYTES
            elif isinstance(argument, float):
                kinds.append(("float64", 0))
                words += struct.unpack("q", struct.pack("d", argument))
            else:
                kinds.append(("int64", 0))
                words.append(argument)
        key = tuple(kinds)
        if key not in self._compiled:
            self._compiled[key] = _compile(self._body, key)
        if _parallel_for()(0, workers, 1, self._compiled[key].address, struct.pack(f"{len(words)}q", *words)):
            raise RuntimeError(f"PyTorch could not run the kernel {self._body.__qualname__}")


@functools.cache
def _parallel_for() -> Any:
    """`at::parallel_for`, from PyTorch's stable C interface."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function


# `_compile` binds these for each kernel. They are globals because Numba cannot cache a closure over functions.
_body: Any = None
_unpack: Any = None


def _run_workers(first_worker: int, end_worker: int, words: Any) -> None:
    tasks, workers, scratch_bytes = words[0], words[1], words[2]
    for worker in range(first_worker, end_worker):
        arguments = _unpack(words, worker * scratch_bytes)
        for task in range(worker * tasks // workers, (worker + 1) * tasks // workers):
            _body(task, *arguments)


def _unpacker(kinds: tuple[tuple[str, int], ...]) -> Any:
    """An intrinsic that rebuilds the arguments from the words into which `ParallelKernel` packed them."""
    argument_types = types.Tuple([ViewType(name, ndim) if ndim else getattr(types, name) for name, ndim in kinds])

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cursor, scratch_offset = builder.gep(arguments[0], [ir.IntType(64)(3)]), arguments[1]
        values = []
        for kind in argument_types:
            pointer = builder.bitcast(cursor, context.get_value_type(kind).as_pointer())
            value, cursor = builder.load(pointer), builder.gep(pointer, [ir.IntType(64)(1)])
            if isinstance(kind, ViewType) and kind.element == "vector":
                view = cgutils.create_struct_proxy(kind)(context, builder, value)
                view.address = builder.add(view.address, scratch_offset)
                value = view._getvalue()
            values.append(value)
        return context.make_tuple(builder, argument_types, values)

    return intrinsic(lambda typing, words, scratch_offset: (argument_types(words, types.int64), emit))


def _compile(body: Callable[..., None], kinds: tuple[tuple[str, int], ...]) -> Any:
    name = f"{body.__name__}_{_fingerprint(body, kinds)}"
    entry = FunctionType(_run_workers.__code__, globals() | {"_body": inlined(body), "_unpack": _unpacker(kinds)}, name)
    entry.__qualname__ = name
    # A folder holds one compiled function, and Numba renames its files into place. So ranks that race, even from
    # different machines, can only replace a file with an equivalent one, and no lock is needed.
    folder = cache_folder() / "numba" / name
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return numba.cfunc(signature, cache=_is_writable(folder), error_model="numpy")(entry)
    finally:
        numba.config.CACHE_DIR = users_folder


def _fingerprint(body: Callable[..., None], kinds: tuple[tuple[str, int], ...]) -> str:
    """Covers all that the machine code depends on. Numba alone would miss a change to a function that is called."""
    sources = [Path(inspect.getfile(body)), *sorted(Path(__file__).parent.glob("*.py"))]
    machine = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), numba.config.CPU_NAME)
    described = (kinds, numba.__version__, machine, [source.read_bytes() for source in sources])
    return hashlib.sha256(repr(described).encode()).hexdigest()[:20]


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        notice(
            f"CPU kernels are compiled again at each start, because {folder.parent} cannot be written "
            f"({error.strerror}). Set MEGATRON_LITE_CACHE to a folder that can."
        )
        return False
    return True
