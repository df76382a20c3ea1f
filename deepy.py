#!/usr/bin/env python
"""GPT-NeoX's launcher: python deepy.py train.py CONFIG..."""

import sys

from megatron_lite.cli.deepy import main

if __name__ == "__main__":
    sys.exit(main())
