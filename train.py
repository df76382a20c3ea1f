#!/usr/bin/env python
"""Training as an ordinary program, also for srun and torchrun: python train.py CONFIG..."""

import sys

from megatron_lite.cli.deepy import main

if __name__ == "__main__":
    sys.exit(main(["train.py", *sys.argv[1:]]))
