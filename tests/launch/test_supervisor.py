"""The watchdog's rules, and the supervisor's door."""

import json
import socket
import threading
from contextlib import closing

import pytest

from megatron_lite.launch.supervise.ending import Cause, Ending
from megatron_lite.launch.supervise.supervisor import Supervisor
from megatron_lite.launch.supervise.watchdog import Heartbeat, describe_hang, is_hung

NOW = 10_000.0


def heartbeat(rank=0, age=0, silence=0, **fields):
    return Heartbeat(rank, entered_at=NOW - age, heard_at=NOW - silence, **{"training_has_begun": True} | fields)


@pytest.mark.parametrize(
    ("heartbeats", "timeout", "hung"),
    [
        ([heartbeat(age=61), heartbeat(age=61)], 60, True),
        ([heartbeat(age=61), heartbeat(age=59)], 60, False),
        ([heartbeat(age=9000, bounded=False), heartbeat(age=9000)], 60, False),
        ([heartbeat(age=9000, bounded=False), heartbeat(age=9000, bounded=False, silence=61)], 60, True),
        ([heartbeat(age=200, training_has_begun=False), heartbeat(age=200)], 60, False),
        ([heartbeat(age=301, training_has_begun=False), heartbeat(age=301)], 60, True),
        ([heartbeat(age=9000, silence=9000)], 0, False),
    ],
)
def test_what_counts_as_a_hang(heartbeats, timeout, hung):
    assert is_hung(heartbeats, NOW, timeout) == hung


def test_rank_outside_the_collective_is_blamed_and_the_rest_are_grouped():
    def stack(file):
        return f'Thread 1:\n  File "link.py"\n\nCurrent thread 2:\n  File "{file}", line 1 in f\n  File "loop.py"\n'

    heartbeats = [heartbeat(rank, age=99 - rank, silence=-1, phase="backward") for rank in range(4)]
    stacks = {rank: stack("data.py" if rank == 2 else "torch/distributed/c10d.py") for rank in range(4)}
    report = describe_hang(heartbeats, stacks, NOW)
    assert "rank 2 is stuck in phase 'backward', which began 97 s ago" in report
    assert "Rank 0, 1, 3 in phase 'backward'" in report
    assert report.count("c10d.py") == 1


def test_only_the_job_s_own_ranks_are_briefed_and_each_once():
    def hello(**fields):
        fields = {"token": supervisor.address.token, "role": "rank", "rank": 0, "host": "h", "pid": 1} | fields
        return json.dumps(fields).encode() + b"\n"

    def knock(greeting):
        connection = socket.create_connection(("127.0.0.1", supervisor.address.port), timeout=30)
        connection.sendall(greeting)
        return connection, connection.recv(4096)

    endings = []
    with closing(Supervisor(1, "127.0.0.1", {"config": "private"}, watchdog_timeout=0, deadline=None)) as supervisor:
        watcher = threading.Thread(target=lambda: endings.append(supervisor.watch()), daemon=True)
        watcher.start()
        for greeting in (b"GET / HTTP/1.1\r\n", b"[]\n", b"\xff\n", b"x" * 4096, hello(token="é"), hello(rank=1)):
            assert knock(greeting)[1] == b""
        rank, answer = knock(hello())
        assert b"private" in answer
        assert knock(hello())[1] == b""
        rank.sendall(json.dumps({"kind": "ended", "cause": Cause.FINISHED, "text": ""}).encode() + b"\n")
        watcher.join(30)
    assert endings == [Ending(Cause.FINISHED)]
