"""`tests/servers` runs the guard inside real vLLM, and `tests/system` inside a real container."""

import asyncio
import os

import pytest

from hostagent import quadlet
from hostagent.host.key_guard import KeyGuard
from hostagent.host.unit_files import install_wait_ready
from tests.samples import LLAMA, VLLM, revision_of
from tests.servers.native import podman_run


@pytest.mark.parametrize(
    ("method", "path", "authorization", "outcome"),
    [
        ("POST", "/invocations", None, 401),
        ("POST", "/invocations", b"Bearer wrong\xff", 401),
        ("POST", "/invocations", b"Bearer right", "passed"),
        ("POST", "/sleep", None, 401),
        ("GET", "/server_info", None, 401),
        ("POST", "/ping", None, 401),
        ("GET", "/health/../server_info", None, 401),
        ("GET", "/health", None, "passed"),
        ("GET", "/metrics/", None, "passed"),
        (None, "/health", None, "websocket.close"),
        (None, "/v1/realtime", b"Bearer right", "passed"),
    ],
)
def test_only_the_key_opens_more_than_health_and_metrics(monkeypatch, method, path, authorization, outcome):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    seen = []

    async def app(*_):
        seen.append("passed")

    async def send(message):
        seen.append(message.get("status", message["type"]))

    scope = {"type": "http", "method": method} if method else {"type": "websocket"}
    headers = [(b"authorization", authorization)] if authorization else []
    asyncio.run(KeyGuard(app)({**scope, "path": path, "headers": headers}, None, send))
    assert [event for event in seen if event != "http.response.body"] == [outcome]


def test_vllm_behind_a_gateway_loads_the_guard_from_a_file_that_any_user_can_read(tmp_path):
    umask = os.umask(0o077)
    try:
        install_wait_ready(tmp_path)
    finally:
        os.umask(umask)
    run = podman_run(quadlet.render(revision_of(VLLM, {"gateway": {}}), {}, tmp_path))
    assert run.args[-2:] == ["--middleware", "hostagent_key_guard.KeyGuard"]
    assert run.env_merge == ["PYTHONPATH=/hostagent${PYTHONPATH:+:$PYTHONPATH}"]
    assert f"{tmp_path}/key_guard.py:/hostagent/hostagent_key_guard.py:ro" in run.volumes
    assert (tmp_path / "key_guard.py").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("settings", "host"),
    [
        (VLLM, {}),
        (LLAMA, {"gateway": {}}),
        ({**VLLM, "secrets": {"VLLM_API_KEY": "own"}}, {"gateway": {}}),
        ({**VLLM, "entrypoint": ["/start.sh"]}, {"gateway": {}}),
        ({**VLLM, "env": {"PYTHONPATH": "/patches"}}, {"gateway": {}}),
        ({**VLLM, "podman_args": ["--unsetenv", "PYTHONPATH"]}, {"gateway": {}}),
        ({**VLLM, "env": {"VLLM_USE_RUST_FRONTEND": "1"}}, {"gateway": {}}),
    ],
)
def test_a_server_that_does_not_need_the_guard_or_could_not_load_it_starts_as_before(
    tmp_path, settings, host
):
    unit = quadlet.render(revision_of(settings, host), {}, tmp_path)
    assert "key_guard" not in unit and "--env-merge" not in unit
