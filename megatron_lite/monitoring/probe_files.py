"""`probes/step-N.json`: one file for each step that was probed."""

import json
from pathlib import Path
from typing import Any

from megatron_lite.utils.files import write_text_atomically

PROBE_FOLDER = "probes"
PROBE_VERSION = 1


def write_probe(log_dir: Path, step: int, probe: dict[str, Any]) -> None:
    (folder := log_dir / PROBE_FOLDER).mkdir(exist_ok=True)
    text = json.dumps({"version": PROBE_VERSION, "step": step} | probe, separators=(",", ":"))
    write_text_atomically(folder / f"step-{step}.json", text + "\n")
