import triton
import triton.language as tl  # noqa: F401 (the interpreter looks for it beside a kernel)
from triton.runtime.errors import InterpreterError


@triton.jit
def _loop(count):
    for _ in range(count):
        pass


def suits_numpy():
    """Triton 3.6's interpreter runs no loop over an argument under NumPy 2.4 or later."""
    try:
        _loop[(1,)](2)
    except InterpreterError as error:
        if "0-dimensional" in str(error):
            return False
        raise
    return True
