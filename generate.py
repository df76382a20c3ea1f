#!/usr/bin/env python
"""Text generation, from the checkpoint that the configs load: python generate.py CONFIG..."""

import sys

from megatron_lite.cli.deepy import main

if __name__ == "__main__":
    sys.exit(main(["generate.py", *sys.argv[1:]]))
