"""Errors that the user can mend."""

from megatron_lite.utils.redaction import redact


class _Explained(Exception):
    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(_Explained):
    """A mistake in what the user gave us. The message names the place and the fix; the command exits 2."""


class ConfigError(UserError):
    """A config file, key or value is wrong."""


class PermissionNeeded(ConfigError):
    """A resume changes something, which the boolean `key` would allow."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class DataError(UserError):
    """A corpus, token file or tokenizer is wrong."""


class DataChanged(PermissionNeeded, DataError):
    pass


class CheckpointError(UserError):
    """A checkpoint cannot be read, or must not be written."""


class TrainingError(_Explained):
    """The run cannot go on, for a reason that the message explains in full; the command exits 1."""
