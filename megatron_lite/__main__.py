import sys

from megatron_lite.cli import main

sys.exit(main())
