import os
import sys

import pytest

# Set before torch is loaded. The models are tiny, and two test workers share the cores with the ranks they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(autouse=True)
def _each_test_gets_its_own_notices():
    from megatron_lite.notices import forget_notices

    forget_notices()
