"""Profiles and revisions for tests."""

import tempfile
from pathlib import Path

import yaml

from hostagent import revision
from hostagent.runtimes import load_configuration
from tests.machine.cache import CHECKOUT

SHIPPED = sorted(path for path in (CHECKOUT / "profiles").glob("*/*.yaml") if path.stem != "host")
VLLM = {"runtime": "vllm", "image": "docker.io/vllm/vllm-openai:latest", "model": "org/model"}
LLAMA = {"runtime": "llamacpp", "image": "ghcr.io/ggml-org/llama.cpp:server", "model": "/m/model.gguf"}
SIDECAR = {"runtime": "container", "image": "localhost/sidecar:1"}
NIGHTLY = "docker.io/vllm/vllm-openai:nightly"
QUICK_UPGRADE = {"repeats": 3, "output_tokens": 4, "skip_tasks": ["code"]}


def write(folder, **files):
    for name, settings in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


def revision_of(settings, host=None, **pins):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), x=settings, host=host or {})
        configuration = load_configuration(Path(folder))
    return revision.build("x", configuration.profile("x"), configuration.host, **pins)


def codes(findings):
    findings = findings["findings"] if isinstance(findings, dict) else findings
    return [finding["code"] if isinstance(finding, dict) else finding.code for finding in findings]


def errors(result):
    return [finding["code"] for finding in result["findings"] if finding["severity"] == "error"]
