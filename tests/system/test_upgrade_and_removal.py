"""Of the package itself. This module runs last, since it leaves no hostagent."""

import pytest

from tests.machine.clients import StreamingClients
from tests.machine.install import copy_packages

pytestmark = [pytest.mark.system, pytest.mark.portable]


def test_upgrading_the_package_under_load_fails_no_request_and_restarts_no_model(host, rootless):
    def processes():
        units = [(it, unit) for unit in ("model@a", "hostagent") for it in (host, rootless)]
        units.append((host, "hostagent-gateway@main"))
        return [it.run(f"systemctl show -P MainPID {unit}").stdout for it, unit in units]

    host.write_profile("host", {"gateway": True})
    host.hostagent("switch", "a")
    assert host.answering() == rootless.serving("a").answering() == "a"
    before = processes()
    copy_packages(host.machine, release=2)
    # With no pauses, they would leave rpm none of the one emulated CPU.
    with (
        StreamingClients(host.machine, host.port, count=1, model="a", pause_s=3) as fronted,
        StreamingClients(host.machine, rootless.port, count=1, model="a", pause_s=6) as direct,
    ):
        host.run(f"{host.machine.package_installer} /srv/rpms/*.rpm", timeout_s=900)
        host.eventually(f"test $(systemctl show -P MainPID hostagent-gateway@main) != {before[-1]}")
        host.eventually(f"! kill -0 {before[-1]}")

    assert direct.failures == fronted.failures == [] and min(direct.answers["a"], fronted.answers["a"]) > 5
    assert "-2" in host.run("rpm -q hostagent").stdout
    assert [old == new for old, new in zip(before, processes(), strict=True)] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert host.hostagent("status")["groups"][0]["state"] == "serving"


def test_after_removal_and_a_reboot_both_models_answer_and_no_unit_has_failed(host, rootless):
    rootless.serving("a")
    # Its gateway goes with the package, and leaves the model on its own port.
    is_fronted = host.hostagent("status")["groups"][0]["gateway"]
    key = host.run("cut -d= -f2 /var/lib/hostagent/server-keys/LLAMA*").stdout.strip() if is_fronted else None
    ports = {host: (18000, key) if is_fronted else (), rootless: ()}
    host.run(f"{host.machine.for_usr} rpm --erase --nodeps $(rpm -qa '*hostagent')")
    host.run("! ls /usr/bin/hostagent /usr/lib64/hostagent")
    assert [each.answering(*port) for each, port in ports.items()] == ["a", "a"]
    host.machine.reboot()

    for each, port in ports.items():
        each.eventually("systemctl is-active model@a", timeout_s=300)
        assert each.answering(*port) == "a"
        assert each.active() == ["a"]
        failed = each.run("systemctl list-units --failed --plain --no-legend 'model*' 'hostagent*'").stdout
        assert failed == ""
    host.run("test -s /var/lib/hostagent/state.db -a -s /etc/hostagent/a.yaml -a -s /srv/models/tiny.gguf")
