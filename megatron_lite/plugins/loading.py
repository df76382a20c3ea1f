"""Import plugins: files and modules that the user names, and the entry points of installed packages."""

import hashlib
import importlib.util
import os
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from megatron_lite.plugins.registry import REGISTRATIONS, Registration, unregister_after
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice

ENTRY_POINT_GROUP = "megatron_lite.plugins"


class Plugin(NamedTuple):
    source: str
    """An absolute path, a module's name, or the name of an installed package."""
    module: str
    folder: str | None
    """Where `sys.path` found it. None for an installed package."""
    checksum: str
    """Of its source code, as it was loaded."""

    @property
    def is_installed(self) -> bool:
        return self.folder is None


PLUGINS: list[Plugin] = []
_entry_points_seen = False


def load_plugin(source: str | os.PathLike[str]) -> None:
    """Import a plugin, as `--plugin` does. The ranks and evaluation jobs that `train` starts then load it too."""
    load_plugins([os.fspath(source)])


def load_plugins(sources: Iterable[str]) -> None:
    """The installed plugins, and then those named. Each is imported once."""
    load_installed()
    modules: list[str] = []
    for source in sources:
        with _importing(f"--plugin {source}"):
            module = _load(source)
        if module in modules:
            notice(f"--plugin {source} is given twice, and is loaded once")
        modules.append(module)


def load_installed() -> None:
    global _entry_points_seen
    if _entry_points_seen:
        return
    _entry_points_seen = True  # at once, since a plugin may itself read a config
    try:
        for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
            package = entry.dist.name if entry.dist else entry.name
            with _importing(f"the installed plugin {package}", f" Mend it, or run: pip uninstall {package}"):
                target = entry.load()
                module = target if isinstance(target, ModuleType) else sys.modules[target.__module__]
                if all(each.module != module.__name__ for each in PLUGINS):
                    if callable(target):
                        target()
                    PLUGINS.append(Plugin(package, module.__name__, None, _checksum(module)))
    except UserError:
        _entry_points_seen = False
        raise


def for_other_processes() -> list[tuple[str, str]]:
    """What `load_from_parent` needs. Installed plugins are found anew in each process."""
    return [(each.source, each.folder) for each in PLUGINS if each.folder is not None]


def plugin_options() -> str:
    """To append to a command that is printed for the user."""
    return "".join(f" --plugin {shlex.quote(source)}" for source, _ in for_other_processes())


def load_from_parent(plugins: Sequence[Sequence[str]]) -> None:
    for _, folder in plugins:
        _search(folder)
    load_plugins(source for source, _ in plugins)


def provider_of(registration: Registration) -> Plugin | None:
    by_module = {each.module: each for each in PLUGINS}
    return next((by_module[name] for name in registration.modules if name in by_module), None)


def without_plugin() -> list[Registration]:
    """What the calling program registered itself, and so no other process can have."""
    return [each for each in REGISTRATIONS if provider_of(each) is None]


def _load(source: str) -> str:
    """Returns the module's name."""
    importlib.invalidate_caches()
    if source.endswith(".py") or os.sep in source or os.path.isfile(source):
        path = Path(source).expanduser().resolve()
        source, folder = str(path), path.parent
        module = _import_path(path)
    elif all(part.isidentifier() for part in source.split(".")):
        _search(os.getcwd())
        module = _import_name(source)
        folder = _file_of(sys.modules[source.partition(".")[0]]).parent
    else:
        raise UserError("this is neither a .py file nor a module's name")
    if all(_file_of(sys.modules[each.module]) != _file_of(module) for each in PLUGINS):
        PLUGINS.append(Plugin(source, module.__name__, str(folder), _checksum(module)))
        if not any(module.__name__ in each.modules for each in REGISTRATIONS):
            notice(f"the plugin {source} registers nothing. It must call register_mixer or the like as it is imported")
    return module.__name__


def _import_name(name: str) -> ModuleType:
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError("there is no such module. Install it, or give the path of its .py file") from None
    if getattr(module, "__file__", None) is None:
        raise UserError("this is not a Python file, nor a package with an __init__.py. Name one of those")
    return module


def _import_path(path: Path) -> ModuleType:
    """Under its own name if that is free, so that importing it again, from a script or a plugin, runs nothing twice."""
    file = path / "__init__.py" if path.is_dir() else path
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"there is no Python file {file}")
    _search(str(path.parent))  # as for a script, the modules beside it can be imported
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(file):
            return module
    name = path.stem.replace(".", "_")
    if name in sys.modules or ((found := importlib.util.find_spec(name)) and found.origin != str(file)):
        name += f"_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:6]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that it hides no installed package


def _file_of(module: ModuleType) -> Path:
    """For a package, its folder."""
    return Path(next(iter(module.__path__)) if hasattr(module, "__path__") else str(module.__file__)).resolve()


def _checksum(module: ModuleType) -> str:
    path = _file_of(module)
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[:16]


@contextmanager
def _importing(what: str, advice: str = "") -> Iterator[None]:
    """A plugin that fails leaves nothing registered, and one message with the line at fault."""
    before = len(REGISTRATIONS)
    try:
        yield
    except (Exception, SystemExit) as error:
        unregister_after(before)
        raise UserError(f"{what}: {_explained(error)}.{advice}") from None


def _explained(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
    frames = list(traceback.walk_tb(error.__traceback__))
    ours = ("megatron_lite", "importlib", "_frozen_importlib", "_frozen_importlib_external", "contextlib")
    theirs = [each for each in frames if each[0].f_globals.get("__name__", "").partition(".")[0] not in ours]
    message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    if not theirs:
        return message.rstrip(".")
    # The innermost line in the plugin's own folder, and not one deep inside a library.
    folder = os.path.dirname(theirs[0][0].f_code.co_filename)
    frame, line = [each for each in theirs if os.path.dirname(each[0].f_code.co_filename) == folder][-1]
    return f"{frame.f_code.co_filename}, line {line}: {message.rstrip('.')}"
