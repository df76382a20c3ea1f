import pkgutil
import traceback


def call(function, *arguments):
    try:
        return pkgutil.resolve_name(f"{__package__}.{function}")(*arguments)
    except BaseException:  # many of PyTorch's exceptions cannot be sent to another process
        raise AssertionError(traceback.format_exc()) from None
