"""The container files, read by their own tools. Nothing is built or started."""

import json
import os
import shutil
import subprocess

import pytest
from service.service_kit import DEPLOY


def program(name):
    return shutil.which(name) or pytest.skip(f"missing program: {name}")


def test_compose_accepts_the_file_and_wants_its_secrets(tmp_path):
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    env = os.environ | {"DATA": str(tmp_path), "DATABASE_PASSWORD": "x"}
    env.pop("PREFECT_API_AUTH_STRING", None)
    refusal = subprocess.run(command, env=env, capture_output=True, text=True)
    assert refusal.returncode and "PREFECT_API_AUTH_STRING" in refusal.stderr

    output = subprocess.check_output(command, env=env | {"PREFECT_API_AUTH_STRING": "a:b"})
    services = json.loads(output)["services"]
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in published] == ["127.0.0.1"]
    assert services["worker"]["volumes"][0]["target"] == str(tmp_path)


def test_the_dockerfile_copies_only_what_is_there_and_let_through():
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    copies = [line.split() for line in (DEPLOY / "Dockerfile").read_text().splitlines()]
    sources = [
        source
        for words in copies
        if words[:1] == ["COPY"] and not words[1].startswith("--from")
        for source in words[1:-1]
    ]
    assert "src" in sources
    for source in sources:
        assert (DEPLOY.parent / source).exists() and f"!{source}" in allowed
