"""The container files, read by their own tools. Nothing is built or started."""

import json
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from servers import servers_python

from tests.flows.service_kit import DEPLOY


def program(name):
    return shutil.which(name) or pytest.skip(f"missing program: {name}")


def test_compose_accepts_the_file_and_wants_its_secrets(tmp_path):
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    env = os.environ | {"DATA": str(tmp_path), "DATABASE_PASSWORD": "x"}
    env.pop("PREFECT_API_AUTH_STRING", None)
    refusal = subprocess.run(command, env=env, capture_output=True, text=True)
    assert refusal.returncode and "PREFECT_API_AUTH_STRING" in refusal.stderr

    env = {name: value for name, value in env.items() if not name.startswith("AWS_")}
    env |= {"PREFECT_API_AUTH_STRING": "a:b", "AWS_ACCESS_KEY_ID": "id"}
    services = json.loads(subprocess.check_output(command, env=env))["services"]
    passed = services["worker"]["environment"]
    assert (passed["AWS_ACCESS_KEY_ID"], passed["AWS_ENDPOINT_URL"]) == ("id", None)
    assert [name for name in services if "build" in services[name]] == ["server"]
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


def test_the_image_has_every_extra():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    installed = re.search(r"whl\)\[(.*)\]", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    assert set(installed) == set(project["optional-dependencies"]) - {"dev"}


RENDER_AND_VALIDATE = """
import asyncio, json, sys, uuid
import kubernetes_validate
from prefect.client.schemas import FlowRun
from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration as Configuration

template, no_server = json.load(open(sys.argv[1])), object()
configuration = asyncio.run(Configuration.from_template_and_values(template, {}, client=no_server))
configuration.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="run"))
job = configuration.job_manifest
# Prefect's worker refuses a template without these two, which Kubernetes drops as unknown there.
pod = job["spec"]["template"]["spec"]
del pod["parallelism"], pod["completions"]
kubernetes_validate.validate(job, "1.33", strict=True)
print(json.dumps(pod))
"""


@pytest.mark.slow
def test_prefects_worker_makes_a_valid_job_of_the_template(tmp_path):
    command = [servers_python(), "-c", RENDER_AND_VALIDATE, DEPLOY / "kubernetes-job-template.json"]
    output = subprocess.check_output(command, env=os.environ | {"PREFECT_HOME": str(tmp_path)})
    pod = json.loads(output.splitlines()[-1])
    assert pod["securityContext"]["fsGroup"] == 1000
    assert pod["containers"][0]["envFrom"][0]["secretRef"]["name"] == "weightship"
