#!/usr/bin/env python
"""Evaluation on tasks, from the checkpoint that the configs load: python eval.py CONFIG..."""

import sys

from megatron_lite.cli.deepy import main

if __name__ == "__main__":
    sys.exit(main(["eval.py", *sys.argv[1:]]))
