"""A moto S3 server on this host, whose requests a test can spoil."""

import contextlib
import io
import logging
import os
import threading
from unittest import mock

import fsspec

BUCKET = "s3://bucket"


@contextlib.contextmanager
def pointed_at(endpoint):
    """Have `s3://` mean that server, with dummy credentials, and look nowhere else for any."""
    options = {
        "endpoint_url": endpoint,
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        "default_block_size": 5 * 2**20,
    }
    environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(fsspec.config.conf, s3=options), mock.patch.dict(os.environ, environment):
        yield


class Server:
    """`fate(method, path)` may return "refused", "unconfirmed" or "repeated" for a request."""

    def __init__(self):
        from moto.server import create_backend_app

        self._app, self.fate = create_backend_app("s3"), lambda *_: None

    def __call__(self, request, respond):
        body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        fate = self.fate(request["REQUEST_METHOD"], request["PATH_INFO"])

        def carry_out(respond):
            return self._app(request | {"wsgi.input": io.BytesIO(body)}, respond)

        if fate in ("unconfirmed", "repeated"):
            list(carry_out(lambda *_: None))
        if fate in ("refused", "unconfirmed"):
            respond("500 Internal Server Error", [("Content-Length", "0")])
            return []
        return carry_out(respond)

    @contextlib.contextmanager
    def running(self):
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, self, threaded=True)
        self.endpoint = f"http://127.0.0.1:{server.port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            with pointed_at(self.endpoint):
                fsspec.filesystem("s3").mkdir(BUCKET)
                yield self
        finally:
            server.shutdown()
            thread.join()
