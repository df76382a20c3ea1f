"""GPT-NeoX's name for `megatron-lite preprocess-chat`."""

import sys

from megatron_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["preprocess-chat", *sys.argv[1:]]))
