"""Real servers to publish to."""

import json
import sys

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.kit import free_port, wait_for
from tests.support.programs import conda_program
from tests.support.servers import running


def pypiserver(kit, tmp_path):
    (tmp_path / "packages").mkdir()
    port, kit.env["INDEX_TOKEN"] = free_port(), "tiger-lily\n"
    program = f"""
import pypiserver
def knows(*login): return login == ("__token__", "tiger-lily")
pypiserver.app(roots=["packages"], auther=knows, disable_fallback=True).run(host="127.0.0.1", port={port})
"""
    with running([sys.executable, "-c", program], port, cwd=tmp_path) as url:
        yield url


def minio(kit, tmp_path):
    keys = {"AWS_ACCESS_KEY_ID": "publisher", "AWS_SECRET_ACCESS_KEY": "tiger-lily"}
    kit.env |= keys | {"AWS_EC2_METADATA_DISABLED": "true"}
    env = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), keys.values(), strict=True))
    env |= {"HOME": str(tmp_path), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    port = free_port()
    command = [
        conda_program("minio-server", "minio"),
        "server",
        f"--address=127.0.0.1:{port}",
        tmp_path / "data",
    ]
    with running(command, port, env=env) as url:
        client = boto3.client("s3", endpoint_url=url, **{name.lower(): value for name, value in keys.items()})

        def made():
            try:
                return client.create_bucket(Bucket="wheels")
            except (BotoCoreError, ClientError):
                return False

        wait_for(made)
        reading = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": "s3:GetObject",
            "Resource": "arn:aws:s3:::wheels/*",
        }
        client.put_bucket_policy(
            Bucket="wheels", Policy=json.dumps({"Version": "2012-10-17", "Statement": [reading]})
        )
        yield url, client
