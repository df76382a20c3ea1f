"""Messages between a rank and the supervisor: one JSON object a line, over TCP."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple, Self

ADDRESS_VARIABLE = "MEGATRON_LITE_SUPERVISOR"

Message = dict[str, Any]


class SupervisorAddress(NamedTuple):
    """Where the supervisor listens, and the token that admits each rank of its job once."""

    token: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.token}@{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        token, _, address = text.partition("@")
        host, _, port = address.rpartition(":")
        return cls(token, host, int(port))


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _notice_a_dead_host(connection)
        self.socket = connection
        self.unread = b""
        self._sending = threading.Lock()

    def send(self, kind: str, **fields: Any) -> None:
        self.send_line(json.dumps({"kind": kind, **fields}))

    def send_line(self, line: str) -> None:
        with self._sending, suppress(OSError):  # a lost peer is dealt with where the connection is read
            self.socket.sendall(f"{line}\n".encode())

    def receive(self) -> bool:
        """Wait for bytes and add them to `unread`. False if the peer is gone."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return False
        self.unread += data
        return bool(data)

    def next_message(self) -> Message | None:
        """The oldest message that has arrived whole, if any."""
        if b"\n" not in self.unread:
            return None
        line, _, self.unread = self.unread.partition(b"\n")
        message: Message = json.loads(line)
        return message


def _notice_a_dead_host(connection: socket.socket) -> None:
    """A machine that loses power closes nothing; probing turns its silence into a closed connection in two minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
