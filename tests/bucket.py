"""moto's S3 server on 127.0.0.1, with a switch for outages."""

import contextlib
import json
import logging
import threading
from pathlib import Path

import boto3
from botocore.config import Config
from moto.server import create_backend_app
from werkzeug.serving import make_server

from reading import Log

KEYS = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}


class Bucket:
    """While a file `down` is in `switches`, uploads fail. With `deaf`, they arrive and are answered as failures."""

    def __init__(self, switches: Path):
        self._switches, self._moto = switches, create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        config = Config(proxies={})
        self.client = boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, config=config, **KEYS)

    @contextlib.contextmanager
    def running(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        try:
            self.client.create_bucket(Bucket="logs")
            yield self
        finally:
            self._server.shutdown()
            self._server.server_close()

    def environment(self, host="127.0.0.1"):
        """For a process that is to reach this server and nothing else."""
        endpoint = self.endpoint.replace("127.0.0.1", host)
        options = {"retries": {"total_max_attempts": 1}, "connector_args": {"use_dns_cache": False}}
        return {name.upper(): value for name, value in KEYS.items()} | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3": json.dumps({"endpoint_url": endpoint, "config_kwargs": options}),
            "no_proxy": "*",
        }

    def log(self, run, folder):
        """A copy of the run in `folder`, as TensorBoard reads it."""
        folder.mkdir()
        for entry in self.client.list_objects_v2(Bucket="logs", Prefix=run + "/").get("Contents", []):
            data = self.client.get_object(Bucket="logs", Key=entry["Key"])["Body"].read()
            (folder / entry["Key"].rpartition("/")[2]).write_bytes(data)
        return Log(folder)

    def _serve(self, request, respond):
        down, deaf = ((self._switches / name).exists() for name in ("down", "deaf"))
        if request["REQUEST_METHOD"] != "PUT" or not (down or deaf):
            return self._moto(request, respond)
        if deaf:
            list(self._moto(request, lambda *_: None))
        respond("503 Service Unavailable", [("Content-Length", "0")])
        return []
