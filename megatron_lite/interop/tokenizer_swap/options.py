"""What a swap is asked to do. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from megatron_lite.utils.errors import UserError

METHODS = ("random", "mean", "zipf", "heuristic", "focus", "wechsel")
MATCHES = ("exact", "symbols", "fuzzy")
NARROW_SPREAD = 0.05

_FASTTEXT = {"text", "jsonl_key", "dimensions", "epochs", "min_count", "workers"}
_WECHSEL = ("source_vectors", "vectors", "dictionary")


@dataclass(frozen=True)
class SwapOptions:
    """Each field is the flag of the same name."""

    method: str
    seed: int = 1234
    spread: float | None = None
    match: Sequence[str] = ("exact",)
    text: Sequence[str] = ()
    jsonl_key: str | None = None
    dimensions: int = 300
    epochs: int = 3
    min_count: int = 10
    workers: int = 1
    token_vectors: Path | None = None
    vectors: Path | None = None
    source_vectors: Path | None = None
    dictionary: Path | None = None

    @property
    def deviation_factor(self) -> float:
        """If the final hidden state has a large norm, head rows sampled at full deviation dominate the logits."""
        if self.spread is not None:
            return self.spread
        return NARROW_SPREAD if self.method in ("focus", "wechsel") else 1.0

    def __post_init__(self) -> None:
        given = {each.name for each in fields(self) if getattr(self, each.name) != each.default} - {"method", "seed"}
        read = {
            "mean": {"spread"},
            "heuristic": {"spread", "match"},
            "focus": {
                "spread",
                "match",
                *(_FASTTEXT if self.text else ["vectors" if self.vectors else "token_vectors"]),
            },
            "wechsel": {"spread", *_WECHSEL},
        }.get(self.method, set())
        # Every method takes --text, so that one command line can try them all.
        if unread := sorted(given - read - {"text", "jsonl_key"}):
            raise UserError(f"{_flag(unread[0])} has no effect with --method {self.method} and these flags. Remove it.")
        if self.method == "wechsel" and (missing := [_flag(name) for name in _WECHSEL if name not in given]):
            raise UserError(f"--method wechsel needs {' and '.join(missing)}.")
        for name in ("dimensions", "epochs", "min_count", "workers"):
            if getattr(self, name) < 1:
                raise UserError(f"{_flag(name)} must be at least 1.")
        if not 0 <= self.deviation_factor <= 10:
            raise UserError("--spread must be from 0 to 10.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to {2**32 - 1}.")
        for name in ("token_vectors", *_WECHSEL):
            if (path := getattr(self, name)) is not None and not path.is_file():
                raise UserError(f"{_flag(name)} {path} is not a file.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
