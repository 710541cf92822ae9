"""S3's clients, pointed at the daemon and at nothing else."""

import os
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config

from support.daemon import Daemon, environment
from support.tokens import token

# Otherwise AWS's libraries read the user's own settings, and may ask a cloud's metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
os.environ.update(OFFLINE)


def client(daemon: Daemon, name: str | None, secret: str | None = None, **config: Any) -> Any:
    """Without a name, it does not sign."""
    defaults: dict[str, Any] = {"signature_version": "s3v4" if name else UNSIGNED, "proxies": {}}
    return boto3.client(
        "s3",
        endpoint_url=daemon.url,
        region_name="us-east-1",
        aws_access_key_id=name or "none",
        aws_secret_access_key=secret or token(name or ""),
        config=Config(retries={"total_max_attempts": 1}, **defaults | config),
    )


def client_environment(daemon: Daemon, name: str) -> dict[str, str]:
    inherited = {
        key: value
        for key, value in environment().items()
        if not key.startswith(("AWS_", "RCLONE_")) and not key.lower().endswith("_proxy")
    }
    settings = {
        "AWS_ENDPOINT_URL": daemon.url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": name,
        "AWS_SECRET_ACCESS_KEY": token(name),
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }
    return inherited | OFFLINE | settings
