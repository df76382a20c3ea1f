"""Rehearse configs without a GPU, and list their Triton kernels: python -m tests.rehearsal mamba-160m"""

import argparse
import os
import sys

from megatron_lite.config.loading import parse_override
from tests.rehearsal import runs
from tests.rehearsal.launches import SHARED_MEMORY


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.rehearsal", description=__doc__)
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="each is rehearsed on its own")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--sm", type=int, nargs="+", choices=list(SHARED_MEMORY), default=list(SHARED_MEMORY))
    parser.add_argument("--variants", action="store_true", help=f"with and without {', '.join(runs.SWITCHES)}")
    options = parser.parse_args()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    keys, problems = dict(map(parse_override, options.set)), []
    for config in options.configs:
        choices, binaries = runs.rehearse(config, keys, runs.EVERY_VARIANT if options.variants else [{}], options.sm)
        print(config, *choices, sep="\n  ")
        print(f"\n{'kernel':40}{'sm':>4}{'registers':>10}{'spilled':>8}{'shared':>8}{'seconds':>8}  setting")
        for each in sorted(binaries):
            figures = f"{each.registers:10}{each.spilled_bytes:8}{each.shared_bytes:8}{each.seconds:8.1f}"
            print(f"{each.kernel:40}{each.capability:4}{figures}  {each.setting}")
            problems += each.problems
    sys.exit("\n".join(dict.fromkeys(problems)) or 0)


if __name__ == "__main__":
    main()
