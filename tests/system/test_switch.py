"""The switch on real systemd, Podman and llama-server."""

import json

import pytest

from tests.machine.operator import llama
from tests.samples import codes

pytestmark = pytest.mark.matrix


@pytest.mark.system
def test_switching_to_what_runs_and_a_dry_run_touch_nothing(host):
    run = host.unit_property("a", "InvocationID")
    assert host.hostagent("switch", "a")["outcome"] == "unchanged"
    assert host.hostagent("switch", "b", "--dry-run")["previous_profile"] == "a"
    assert host.unit_property("a", "InvocationID") == run


def test_each_failed_start_is_explained_by_its_own_run(host):
    host.write_profile("broken", llama("broken", args=["--no-such-flag"]))
    result = host.hostagent("switch", "broken", exit_code=4)
    assert codes(result) == ["start-failed", "bad-argument"]
    assert "--no-such-flag" in result["findings"][1]["message"]

    host.machine.write("/srv/models/junk.gguf", "not a model, though long enough to be read")
    host.write_profile("broken", llama("broken", "junk"))
    assert codes(host.hostagent("switch", "broken", exit_code=3)) == ["model-corrupt"]
    forced = host.hostagent("switch", "broken", "--force", exit_code=4)
    assert codes(forced)[-2:] == ["start-failed", "model-corrupt"]
    assert codes(host.hostagent("diagnose", "broken", exit_code=1)) == ["model-corrupt"]
    assert host.answering() == "a"
    assert host.active() == host.boot_choices() == ["a"]
    assert "invalid magic" in host.run("hostagent logs broken").stdout
    assert "--no-such-flag" in host.run("journalctl -u model@broken").stdout


def test_editing_the_running_profile_into_a_broken_one_restores_the_earlier_revision(host):
    before = host.run("cat /etc/containers/systemd/model@a.container").stdout
    host.write_profile("a", llama("edited", args=["--no-such-flag"]))
    try:
        assert "profile-edited" in codes(host.hostagent("status"))
        result = host.hostagent("switch", "a", exit_code=4)
        assert result["previous_revision"] != result["revision"]
        assert host.answering() == "a"
        assert host.run("cat /etc/containers/systemd/model@a.container").stdout == before
    finally:
        host.write_profile("a", llama("a"))


def test_a_rollback_undoes_a_stop(host):
    host.hostagent("stop")
    assert host.active() == host.boot_choices() == []
    assert host.unit_property("a", "ActiveState") == "inactive"
    assert host.hostagent("rollback")["profile"] == "a"


@pytest.mark.system
def test_plain_systemctl_keeps_exclusion_with_the_daemon_stopped(host):
    host.hostagent("pull", "b")
    host.run("systemctl stop hostagent.socket hostagent.service")
    try:
        assert host.answering() == "a"
        # No pause before the question: `active` means answering.
        for name in "bab":
            host.run(f"systemctl start model@{name} && curl -sf 127.0.0.1:8000/health")
            assert host.active() == [name]
    finally:
        host.run("systemctl start hostagent.service")
    status = host.hostagent("status")
    assert [status["groups"][0][key] for key in ("profile", "state", "committed")] == ["b", "serving", "a"]
    assert "not-committed" in codes(status)

    run = host.unit_property("b", "InvocationID")
    assert host.hostagent("switch", "b")["outcome"] == "done"
    assert host.unit_property("b", "InvocationID") == run


def test_a_crashed_server_comes_back_and_drop_ins_apply(host):
    host.machine.write("/etc/systemd/system/model@a.service.d/admin.conf", "[Service]\nNice=3\n")
    host.run("systemctl daemon-reload; podman kill model-a")
    host.eventually("test $(systemctl show -P NRestarts model@a) = 1 && systemctl is-active model@a")
    assert host.answering() == "a"
    assert host.unit_property("a", "Nice") == "3"


def test_units_follow_the_folder_and_spare_what_is_not_ours(host):
    foreign = "[Container]\nImage=localhost/other\n"
    host.machine.write("/etc/containers/systemd/model@theirs.container", foreign)
    host.write_profile("theirs", llama("theirs"))
    host.write_profile("unpulled", llama("unpulled"))
    host.eventually("test $(systemctl show -P RefuseManualStart model@unpulled) = yes")
    assert host.run("systemctl start model@unpulled", check=False).returncode != 0
    assert codes(host.hostagent("switch", "theirs", exit_code=3)) == ["unit-foreign"]

    host.run("cd /etc/hostagent; rm theirs.yaml unpulled.yaml; mv a.yaml /tmp")
    try:
        host.eventually("test ! -e /etc/containers/systemd/model@unpulled.container")
        assert host.run("cat /etc/containers/systemd/model@theirs.container").stdout == foreign
        assert host.active() == host.boot_choices() == ["a"]
    finally:
        host.run("mv /tmp/a.yaml /etc/hostagent; rm /etc/containers/systemd/model@theirs.container")


@pytest.mark.system
def test_what_can_fail_early_is_refused_while_the_old_model_serves(host):
    run = host.unit_property("a", "InvocationID")
    host.run("systemd-run --unit squatter -p DynamicUser=yes python3 -m http.server 8001 --bind 127.0.0.1")
    host.write_profile("host", {"groups": {"side": {"port": 8001}}})
    host.run("podman create --name handmade localhost/python:test true")
    host.eventually("curl -s 127.0.0.1:8001")
    cases = {
        ("port-taken",): llama("x", group="side"),
        ("image-missing",): llama("x", image="localhost/absent:1"),
        ("model-missing",): llama("x", "absent"),
        ("container-taken", "secret-missing", "gpu-device-missing"): llama(
            "x", container="handmade", secrets={"LLAMA_API_KEY": "absent"}, gpus=[7]
        ),
    }
    try:
        for expected, profile in cases.items():
            host.write_profile("x", profile)
            assert tuple(codes(host.hostagent("switch", "x", exit_code=3)))[: len(expected)] == expected
        host.run("fallocate -l 20G /filler || true")
        assert codes(host.hostagent("switch", "b", exit_code=3)) == ["disk-full"]
    finally:
        host.run("rm -f /filler /etc/hostagent/{x,host}.yaml; systemctl stop squatter; podman rm handmade")
    assert host.unit_property("a", "InvocationID") == run


@pytest.mark.system
def test_only_root_and_the_group_reach_the_daemon(host):
    as_nobody = "setpriv --reuid=65534 --regid=65534"
    outsider = host.run(f"HOME=/nonexistent {as_nobody} --clear-groups hostagent stop --json", check=False)
    assert codes(json.loads(outsider.stdout)) == ["daemon-unreachable"]
    member = host.run(f"HOME=/nonexistent {as_nobody} --groups=hostagent hostagent status --json")
    assert json.loads(member.stdout)["groups"][0]["state"] == "serving"
