"""The files of a `log_dir`, and how they make way for another run or for steps that are taken again.

Nothing here deletes or overwrites anything.
"""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from megatron_lite.monitoring.metrics_file import ABANDONED_FOLDER, METRICS_FILE
from megatron_lite.monitoring.probe_files import PROBE_FOLDER
from megatron_lite.monitoring.record_format import RECORD_FILE, Record
from megatron_lite.utils.files import unused_path
from megatron_lite.utils.notices import notice

EVALUATION_FOLDER = "evaluation"
PROFILE_FOLDER = "profile"

# The record is last, since it says whose the others are if a kill cuts a move short.
_OF_A_RUN = (METRICS_FILE, PROBE_FOLDER, PROFILE_FOLDER, EVALUATION_FOLDER, ABANDONED_FOLDER, RECORD_FILE)
_OF_A_STEP = re.compile(r"(?:step-|global_step)([0-9]+)\.\w+")


def read_record(folder: Path) -> Record | None:
    try:
        return Record.model_validate_json((folder / RECORD_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def earlier_runs(folder: Path) -> list[Path]:
    return sorted(folder.glob("earlier-*"))


def make_way(folder: Path, own_logs: Path | None) -> None:
    """Leave in `folder` only this run's logs, which are in `own_logs` if it has any yet."""
    if own_logs == folder:
        if read_record(folder) is None and (place := _set_aside(folder, (RECORD_FILE,))):
            notice(f"{folder} held a {RECORD_FILE} that cannot be read, which is now in {place}")
        return
    if place := _set_aside(folder, _OF_A_RUN):
        notice(f"{folder} held the logs of another run, which are now in {place}")
        if (place / EVALUATION_FOLDER).exists() and not (own_logs and (own_logs / EVALUATION_FOLDER).exists()):
            (folder / EVALUATION_FOLDER).mkdir()  # SLURM fails a waiting job whose output folder has gone
    if own_logs is not None:
        _move(own_logs, folder, _OF_A_RUN)
        notice(f"this run's logs so far were in {own_logs}, and go on in {folder}")
        with suppress(OSError):
            own_logs.rmdir()


def abandon_files_after(folder: Path, step: int) -> None:
    """Probes and task results of steps that will be taken again, and may then be others."""
    for path in [*(folder / PROBE_FOLDER).glob("*"), *(folder / EVALUATION_FOLDER).glob("*")]:
        if (match := _OF_A_STEP.fullmatch(path.name)) and int(match[1]) > step:
            (place := folder / ABANDONED_FOLDER / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.rename(unused_path(place / path.name))


def _set_aside(folder: Path, names: tuple[str, ...]) -> Path | None:
    if not any((folder / name).exists() for name in names):
        return None
    place = next(place for number in count(1) if not (place := folder / f"earlier-{number}").exists())
    place.mkdir()
    _move(folder, place, names)
    return place


def _move(source: Path, target: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (source / name).exists():
            (source / name).rename(target / name)
