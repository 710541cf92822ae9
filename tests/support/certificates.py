"""Certificates for loopback, made by the openssl program."""

import subprocess
from pathlib import Path


def make_certificate(directory: Path, name: str, *options: object) -> tuple[Path, Path]:
    """The certificate and its key. It is self-signed unless the options name a -CA."""
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    command = (
        f"openssl req -x509 -nodes -days 2 -subj /CN={name} -newkey ec -pkeyopt "
        "ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1 "
        "-addext keyUsage=digitalSignature,keyCertSign"
    )
    arguments = [*command.split(), "-out", certificate, "-keyout", key, *options]
    subprocess.run([str(a) for a in arguments], check=True, capture_output=True)
    return certificate, key
