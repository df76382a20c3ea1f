"""The same as `megatron-lite train-tokenizer`."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-tokenizer", *sys.argv[1:]]))
