"""Command lines as people type and paste them."""

import argparse
import re
from collections.abc import Sequence


class Parser(argparse.ArgumentParser):
    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Options may stand between the positional arguments, and have hyphens or underscores."""
        words = [self._as_declared(word) for word in argv]
        parse = self.parse_known_args if "--" in words else self.parse_known_intermixed_args
        arguments, unknown = parse(words)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._advice(unknown[0])}")
        return arguments

    def add_plugin_option(self) -> None:
        self.add_argument(
            "--plugin",
            action="append",
            default=[],
            dest="plugins",
            metavar="FILE_OR_MODULE",
            help="Python code that registers layers, objectives, optimizers, schedules or callbacks; repeatable",
        )

    def _as_declared(self, word: str) -> str:
        """A word processor also turns two hyphens into a dash."""
        if (option := re.fullmatch("(?:--|[\u2013\u2014]-?)([\\w-]+)(=.*)?", word, re.DOTALL)) is None:
            return word
        flags = {flag.replace("_", "-"): flag for action in self._actions for flag in action.option_strings}
        flag = flags.get("--" + option[1].replace("_", "-"))
        return word if flag is None else flag + (option[2] or "")

    def _advice(self, word: str) -> str:
        from megatron_lite.config.args import setting_keys

        key = word.lstrip("-").partition("=")[0].replace("-", "_")
        has_set = any("--set" in action.option_strings for action in self._actions)
        return (
            f". To set that key, write --set {key}=VALUE" if has_set and key.partition(".")[0] in setting_keys() else ""
        )
