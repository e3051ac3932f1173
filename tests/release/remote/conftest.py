"""A real S3 server (SeaweedFS) on loopback, a relay in front of it, and a tiny model."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fake_hub
import pytest
import tiny
from prefect_server import eventually
from servers import servers_python, serving_mlflow

from tests.release.remote.writable_hub import TOKEN, WritableHub
from weightship.storage.fsspec_client import file_system

LOOPBACK = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "TESTACCESSKEY7Q", "test-secret-4fz9"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        parts = ("master", "volume", "filer", "s3")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        options = self.ports | {
            "dir": self.folder,
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "s3.ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",  # Elects its one master sooner.
            "volume.max": 64,  # Each bucket takes seven, and so does the server's own log.
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            "s3.config": self.folder / "users.json",
        }
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.folder, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]},
            )  # fmt: skip
        eventually(self._takes_objects, 180)

    def kill(self):
        self.process.kill()
        self.process.wait()
        for name, port in self.ports.items():  # It has no option for where these go.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )

    @property
    def client(self):
        """Stock s3fs, not through the relay."""
        import s3fs

        return s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=f"http://{LOOPBACK}:{self.port}",
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )

    def _takes_objects(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            socket.create_connection((LOOPBACK, self.port)).close()
            if not self.client.exists("models"):
                self.client.mkdir("models")
            self.client.pipe("models/ready", b"yes")
        except OSError:
            return False
        return True


class Relay(ThreadingHTTPServer):
    """Counts what passes. `before(method, path)` may act, or answer: STATUS or (STATUS, BODY).

    Where `loses(method, path)` is true, the store gets the request and the client no reply.
    The headers in `ignored` never reach the store, as if it did not know them.
    """

    def __init__(self, port):
        super().__init__((LOOPBACK, 0), _Forward)
        self.port = port
        self.reset()

    def reset(self):
        self.before = lambda method, path: None
        self.loses = lambda method, path: False
        self.ignored = ()
        self.requests, self.downloaded, self.bodies_to_cut = [], 0, 0

    def handle_error(self, request, client_address):
        """Tests kill both ends."""


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self._body()
        if status := self.server.before(self.command, self.path):
            status, error = status if isinstance(status, tuple) else (status, b"")
            self.send_response(status)
            self.send_header("Content-Length", str(len(error)))
            self.end_headers()
            self.wfile.write(error)
            return
        spent = ("Expect", "Transfer-Encoding")
        headers = {name: value for name, value in self.headers.items() if name not in spent}
        if any(name in headers for name in self.server.ignored):
            headers = self._signed_anew(headers, body)
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.server.port)) as store:
            store.request(self.command, self.path, body, headers)
            answer = store.getresponse()
            content = answer.read()
        self.server.requests.append((self.command, self.path, answer.status))
        if self.server.loses(self.command, self.path):
            self.close_connection = True
            return
        self.server.downloaded += len(content)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if answer.status == 206 and self.server.bodies_to_cut:
            self.server.bodies_to_cut -= 1
            content, self.close_connection = content[: len(content) // 2], True
        self.wfile.write(content)

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def _signed_anew(self, headers, body):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        kept = {name: value for name, value in headers.items() if name not in self.server.ignored}
        request = AWSRequest(self.command, f"http://{headers['Host']}{self.path}", kept, body)
        S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("missing program: weed (SeaweedFS)")
    server = S3Server(tmp_path_factory.mktemp("weed"))
    with pytest.MonkeyPatch.context() as patch, Relay(server.port) as relay:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{relay.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": f"{LOOPBACK},{os.environ.get('no_proxy', '')}",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        server.relay = relay
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            server.start()
            yield server
        finally:
            server.kill()
            relay.shutdown()
            file_system.cache_clear()
    shutil.rmtree(server.folder)


@pytest.fixture
def relay(s3_server):
    s3_server.relay.reset()
    yield s3_server.relay
    s3_server.relay.reset()


@pytest.fixture
def s3(s3_server):
    return s3_server.client


@pytest.fixture
def root(s3_server):
    """A prefix of this test's own."""
    return f"s3://models/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    yield from fake_hub.serving(WritableHub, tmp_path_factory, monkeypatch)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """The real server on SQLite, behind a relay."""
    folder = tmp_path_factory.mktemp("mlflow")
    with serving_mlflow(servers_python(), folder) as port, Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def registry(mlflow_server, monkeypatch):
    """MLflow's own client."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{LOOPBACK}:{mlflow_server.server_port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    import mlflow

    yield mlflow.MlflowClient()
    mlflow_server.reset()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("remote") / "model")


@pytest.fixture
def make_keys(tmp_path):
    """Writes a key pair, and returns the two paths."""
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec

    def make(key=None, encryption=None):
        key = key or ec.generate_private_key(ec.SECP256R1())
        private, public = (tmp_path / f"{uuid.uuid4().hex}.{kind}" for kind in ("key", "pub"))
        encryption = encryption or pem.NoEncryption()
        private.write_bytes(
            key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)
        )
        layout = pem.PublicFormat.SubjectPublicKeyInfo
        public.write_bytes(key.public_key().public_bytes(pem.Encoding.PEM, layout))
        return private, public

    return make
