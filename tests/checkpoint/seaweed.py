"""A real S3 server on loopback."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import s3fs

ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
BUCKET = "bucket"


class Seaweed:
    def __init__(self, program, folder):
        self._folder = folder
        self._process = None
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self._sockets = [  # the server puts these in /tmp whatever it is told
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock")
            for name, port in ports.items()
            if "grpc" in name
        ]
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        identity = {
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",  # no election to wait for
            # By default the server turns read-only when little of the disk is free.
            "master.volumeSizeLimitMB": 64,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            **ports,
        }
        self._command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.client = s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=self.endpoint,
            use_listings_cache=False,
            config_kwargs={"retries": {"total_max_attempts": 1}},
        )
        self.client.retries = 1

    def start(self):
        if self._process is not None:
            return
        log = self._folder / "server.log"
        with log.open("a") as output:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while True:
            try:
                self.client.makedirs(BUCKET, exist_ok=True)
                self.client.pipe_file(f"{BUCKET}/ready", b"ready")
                assert self.client.cat_file(f"{BUCKET}/ready") == b"ready"
                return
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.2)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
            for path in self._sockets:
                path.unlink(missing_ok=True)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
