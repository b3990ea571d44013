"""A real S3 server: SeaweedFS if `scripts/setup-s3` has installed it, and otherwise moto."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from .ports import reserved_port
from .proxy import Proxy

KEY, SECRET, BUCKET = "dummy-key", "dummy-secret-0123456789", "bucket"
_WEED = Path(__file__).parents[2] / ".tools" / "s3" / "bin" / "weed"


def options_for(url):
    """The `storage_options` that reach a server or a proxy."""
    return {"endpoint_url": url, "key": KEY, "secret": SECRET}


class Server:
    """A running S3 server, with methods to write objects to it."""

    def __init__(self, port, kind):
        import botocore.config
        import botocore.session

        self.port, self.kind, self.url = port, kind, f"http://127.0.0.1:{port}"
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(
                signature_version="s3v4",
                # A busy SeaweedFS can answer its first large upload with an internal error.
                retries={"max_attempts": 3},
                request_checksum_calculation="when_required",
            ),
        )

    def put(self, url, data):
        self.client.put_object(Bucket=BUCKET, Key=url.removeprefix(f"s3://{BUCKET}/"), Body=data)
        return url

    def delete(self, url):
        self.client.delete_object(Bucket=BUCKET, Key=url.removeprefix(f"s3://{BUCKET}/"))

    def signed(self, url):
        """A web address for an object, for clients that know nothing of S3."""
        parameters = {"Bucket": BUCKET, "Key": url.removeprefix(f"s3://{BUCKET}/")}
        return self.client.generate_presigned_url("get_object", parameters)

    def folder(self):
        """The URL of a new, empty folder."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def upload(self, path, url=None):
        """Copies a file, or what is in a folder, into the folder `url`; returns the copy's URL."""
        path, url = Path(path), url or self.folder()
        if path.is_file():
            return self.put(f"{url}/{path.name}", path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put(f"{url}/{file.relative_to(path).as_posix()}", file.read_bytes())
        return url


class Bucket(Proxy):
    """A proxy in front of a `Server`, with that server's methods for writing, which bypass it."""

    def __init__(self, server):
        super().__init__(server.port)
        self.options = options_for(self.url)
        self.put, self.upload = server.put, server.upload
        self.delete, self.folder = server.delete, server.folder

    def open(self, source, storage_options=(), **options):
        import stoker

        return stoker.open(source, storage_options=self.options | dict(storage_options), **options)


@contextlib.contextmanager
def running():
    """Starts a server on loopback, and stops it at the end of the block."""
    weed = shutil.which(os.environ.get("STOKER_TEST_WEED", _WEED))
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        port, *others = (reserved_port() for _ in range(8))
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        command = _seaweed_command(weed, Path(folder), [port, *others]) if weed else moto
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            server = Server(port, "SeaweedFS" if weed else "moto")
            _wait_until_ready(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()


def _seaweed_command(weed, folder, ports):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{service}.port{suffix}"
        for service in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    flags = dict(zip(names, ports, strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
    }
    return [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]


def _wait_until_ready(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            server.client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(BotoCoreError, ClientError):
            return server.put(f"s3://{BUCKET}/ready", b"yes")
        time.sleep(0.2)
    log.seek(0)
    raise RuntimeError(f"{server.kind} did not start:\n{log.read()[-3000:]}")
