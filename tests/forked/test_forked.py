"""The stand-in behaves as the real Python does."""

import signal
import subprocess

import psutil
import pytest

from tests import forked
from tests.support import ROOT, python

pytestmark = pytest.mark.slow

REPORT = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["PROBE"])
print("to stderr", file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("program", [("-c", REPORT), ("-m", "report"), ("-P", "-c", REPORT), ("report.py",)])
def test_a_program_sees_and_says_the_same(tmp_path, program):
    (tmp_path / "report.py").write_text(REPORT)
    options = {"expect": 3, "cwd": tmp_path, "env": {"PROBE": "a b"}}
    real, stand_in = (python(*program, "an argument", fresh=fresh, **options) for fresh in (True, False))
    assert (stand_in.stdout, stand_in.stderr) == (real.stdout, real.stderr)


def test_a_failure_is_never_taken_for_success():
    assert python("-c", "1 / 0", expect=1, fresh=False).stderr.endswith("ZeroDivisionError: division by zero\n")
    python("-c", "import os; os.kill(os.getpid(), 9)", expect=-9, fresh=False)


@pytest.fixture
def stand_in():
    if "forked-" not in forked.executable():
        pytest.skip("nothing is forked on this machine")
    return forked.executable()


@pytest.mark.usefixtures("stand_in")
def test_a_variable_that_is_read_at_startup_gets_a_fresh_process():
    question = ("-c", "import sys; print('torch' in sys.modules)")
    assert python(*question, fresh=False).stdout == "True\n"
    assert python(*question, fresh=False, env={"OMP_NUM_THREADS": "37"}).stdout == "False\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program(stand_in, monkeypatch, number):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    program = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with subprocess.Popen([stand_in, "-c", program], stdout=subprocess.PIPE) as client:
        child = psutil.Process(int(client.stdout.readline()))
        assert child.pid != client.pid
        client.send_signal(number)
        assert client.wait() == -number
        child.wait(120)
