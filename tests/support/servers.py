"""Real servers on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

PASSWORD = "s3cr3t-pa55"


def free_ports(count):
    """Returns different ports that are free on loopback."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [own.getsockname()[1] for own in sockets]


class Server:
    """A process that is ready once `probe` succeeds. `url` and `options` are for PrefixStore."""

    def __init__(self, command, folder, url, options, probe):
        self.url, self.options = url, options
        with open(folder / "log", "w") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while True:
            try:
                probe()
                return
            except Exception:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError((folder / "log").read_text()[-3000:]) from None
                time.sleep(0.05)

    def freeze(self):
        """Stops the server from answering, and leaves its connections open."""
        os.kill(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def valkey(program, folder, *settings):
    """Starts a Valkey server with a password, and with any further words on its command line."""
    import valkey

    (port,) = free_ports(1)
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *settings]
    url = f"valkey://:{PASSWORD}@127.0.0.1:{port}/0"
    return Server([*command, "--requirepass", PASSWORD], folder, url, {}, valkey.from_url(url).ping)


@contextlib.contextmanager
def valkey_cluster(program, folder, *settings):
    """Starts three shards, and yields them once each knows that all slots are served."""
    import valkey as client

    with contextlib.ExitStack() as stack:
        shards, admins = [], []
        for index in range(3):
            (own := folder / str(index)).mkdir()
            (bus,) = free_ports(1)
            cluster = "--cluster-enabled", "yes", "--cluster-port", str(bus)
            shards.append(stack.enter_context(valkey(program, own, *cluster, *settings)))
            admins.append(stack.enter_context(client.from_url(shards[-1].url)))
            slots = 16384 * index // 3, 16384 * (index + 1) // 3 - 1
            admins[-1].execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            port = admins[-1].connection_pool.connection_kwargs["port"]
            for earlier in admins[:-1]:
                earlier.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)
        deadline = time.monotonic() + 120
        while not all(b"state:ok" in admin.execute_command("CLUSTER", "INFO") for admin in admins):
            assert time.monotonic() < deadline, "the shards did not join"
            time.sleep(0.05)
        yield shards


def s3(program, folder):
    """Starts SeaweedFS as an S3 server with one bucket. The key "reader" may not write."""
    import s3fs

    rights = {"tester": ["Admin", "Read", "Write"], "reader": ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": PASSWORD}], "actions": may}
        for key, may in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    command = [program, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-s3.config=s3.json", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    options = {
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "key": "tester",
        "secret": PASSWORD,
    }

    def probe():
        socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
        system = s3fs.S3FileSystem(**options)
        system.mkdirs("bucket", exist_ok=True)
        system.pipe_file("bucket/probe", b"up")

    return Server(command, folder, "s3://bucket/some [prefix]*", options, probe)
