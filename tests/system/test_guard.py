"""What the daemon does unasked, on real systemd, Podman and llama-server."""

import json

import pytest

from tests.machine.operator import llama, sidecar
from tests.samples import codes

pytestmark = pytest.mark.matrix


def latest(host):
    return host.hostagent("history", "-n", "1")["switches"][0]


def until_latest(host, kind, timeout_s=180):
    host.eventually(f"hostagent history -n 1 | grep -E ' {kind} .* done '", timeout_s)
    return latest(host)


@pytest.mark.system
def test_a_server_that_keeps_dying_on_probation_is_rolled_back(host):
    host.write_profile("frail", llama("frail"))
    host.hostagent("switch", "frail")
    host.run("podman kill model-frail")
    host.eventually("test $(systemctl show -P NRestarts model@frail) = 1; systemctl is-active model@frail")
    assert latest(host)["kind"] == "switch"
    host.run("podman kill model-frail")
    assert codes(until_latest(host, "rollback"))[0] == "probation-failed"
    assert (host.answering(), host.active(), host.boot_choices()) == ("a", ["a"], ["a"])
    assert "probation-failed" in codes(host.hostagent("status"))
    host.run("rm /etc/hostagent/frail.yaml; hostagent switch a")


def test_a_frozen_server_is_restarted(host):
    host.write_profile("host", {"probation": 0})
    try:
        host.run("pkill -STOP -x llama-server")
        assert codes(until_latest(host, "restart", timeout_s=400)) == ["server-hung"]
        assert host.answering() == "a"
    finally:
        host.run("rm /etc/hostagent/host.yaml")


def test_a_container_that_is_removed_while_it_starts_is_said_to_have_been_stopped(host):
    host.write_profile("removed", sidecar(entrypoint=["python3", "-c", "import time; time.sleep(900)"]))
    with host.begin("switch", "removed", until="Starting removed") as command:
        host.eventually("podman top model-removed | grep -q time.sleep")
        host.run("podman rm -f model-removed")
        assert codes(json.load(command.stdout)) == ["start-failed", "server-stopped"]
    host.run("rm /etc/hostagent/removed.yaml")


@pytest.mark.system
def test_cancel_from_another_terminal_returns_once_the_old_model_answers(host):
    host.write_profile("endless", sidecar(entrypoint=["python3", "-c", "import time; time.sleep(900)"]))
    with host.begin("switch", "endless", until="Starting endless") as command:
        (cancelled,) = host.hostagent("cancel")["cancelled"]
        assert cancelled.startswith("a switch to endless by root") and host.answering() == "a"
        assert command.wait() == 4
    host.run("rm /etc/hostagent/endless.yaml")
