"""A real S3-compatible server on loopback: SeaweedFS, from conda-forge."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import fsspec
import pytest

HOST, KEY, SECRET, BUCKET = "127.0.0.1", "tests", "only-for-tests", "runs"


def environment(endpoint):
    """Everything that the S3 client would otherwise look up in the user's files or on the network."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


@contextmanager
def serving(folder):
    """Starts a server with one bucket. Yields the environment for its clients, and a file system on it."""
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS: conda install -c conda-forge seaweedfs")
    if fsspec.config.conf.get("s3"):
        pytest.skip("fsspec is configured for another S3 store")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = _free_ports(
        f"{part}.{port}" for part in ("master", "volume", "filer", "s3") for port in ("port", "port.grpc")
    )
    command = ["weed", "server", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-dir=."]
    command += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    variables = environment(f"http://{HOST}:{ports['s3.port']}")
    with (folder / "log.txt").open("w") as log, pytest.MonkeyPatch.context() as patch:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _wait_for(ports["s3.port"], server, folder / "log.txt")
            for name, value in variables.items():
                patch.setenv(name, value)
            s3fs.S3FileSystem.clear_instance_cache()
            files = s3fs.S3FileSystem(use_listings_cache=False)
            assert files.connect().meta.endpoint_url == variables["AWS_ENDPOINT_URL"]
            files.mkdir(BUCKET)
            yield variables, files
        finally:
            server.kill()
            server.wait()
            s3fs.S3FileSystem.clear_instance_cache()


def _free_ports(names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}


def _wait_for(port, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
