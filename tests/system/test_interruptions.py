"""Kills, Ctrl-C, reboots and power cuts. A gated server holds each switch in its start."""

import json

import pytest

from tests.machine.operator import llama, sidecar
from tests.samples import codes

pytestmark = pytest.mark.matrix

GATED = sidecar(env={"GATE": "/shared/gate"})
STARTED = "test $(systemctl show -P SubState model@{}) = start-post"


@pytest.fixture
def switching(host):
    """`hostagent switch gated`, with `a` stopped and the new server not yet answering."""
    host.run("rm -f /srv/shared/gate")
    host.write_profile("gated", GATED)
    with host.begin("switch", "gated", until="Starting gated") as command:
        host.eventually(STARTED.format("gated"))
        yield command
        command.kill()


def outcome(command):
    output, _ = command.communicate(timeout=240)
    return command.returncode, json.loads(output)["outcome"]


@pytest.mark.system
def test_a_killed_daemon_s_successor_finishes_the_switch(host, switching):
    host.run("systemctl kill --signal=KILL hostagent; touch /srv/shared/gate")
    assert outcome(switching) == (0, "done")
    assert host.active() == host.boot_choices() == ["gated"]


def test_a_killed_daemon_s_successor_undoes_a_switch_whose_server_died(host, switching):
    host.run("systemctl kill --signal=KILL hostagent; podman kill model-gated")
    assert outcome(switching) == (4, "rolled-back")
    assert host.answering() == "a"
    assert host.active() == host.boot_choices() == ["a"]


def test_ctrl_c_undoes_the_switch(host, switching):
    host.run(f"kill -INT {switching.guest_pid}")
    assert outcome(switching) == (4, "rolled-back")
    assert host.answering() == "a"


def test_a_closed_terminal_aborts_nothing_and_a_second_switch_waits_its_turn(host, switching):
    host.run(f"kill -HUP {switching.guest_pid}")
    busy = host.hostagent("switch", "b", exit_code=3)
    assert codes(busy) == ["busy"]
    assert f"a switch to gated by root (pid {switching.guest_pid})" in busy["findings"][0]["message"]

    with host.begin("switch", "a", "--wait", until="Waiting for") as second:
        host.run("touch /srv/shared/gate")
        assert outcome(second) == (0, "done")
    last_two = host.hostagent("history", "-n", "2")["switches"]
    assert [(it["profile"], it["outcome"]) for it in last_two] == [("a", "done"), ("gated", "done")]


def test_a_power_cut_while_the_committed_profile_is_being_replaced_by_its_own_edit(host):
    host.run("rm -f /srv/shared/gate")
    host.write_profile("a", GATED)
    try:
        host.run("sync")
        with host.begin("switch", "a", until="Starting a") as command:
            host.eventually(STARTED.format("a"))
            host.machine.cut_power()
            command.kill()
        host.machine.boot()
        host.eventually("hostagent history -n 1 | grep rolled-back")
        assert host.answering() == "a"
    finally:
        host.write_profile("a", llama("a"))
