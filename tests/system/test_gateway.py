"""The gateway on real systemd, with real llama-server and the official client."""

import time

import pytest

from tests.machine.clients import StreamingClients
from tests.machine.gpu import CARD, vllm
from tests.machine.operator import llama, sidecar
from tests.samples import codes


@pytest.fixture(scope="module")
def fronted(operator):
    operator.write_profile("host", {"gateway": True})
    for name in ("one", "two"):
        operator.write_profile(name, llama(name, slots=4))
    operator.write_profile("broken", llama("broken", args=["--no-such-flag"]))
    operator.hostagent("switch", "one", "--wait")
    yield operator
    operator.run("cd /etc/hostagent; rm -f {host,one,two,broken}.yaml")


@pytest.mark.parametrize(
    ("count", "switches"),
    [pytest.param(3, 2, marks=pytest.mark.system), pytest.param(16, 20, marks=pytest.mark.matrix)],
)
def test_streaming_clients_lose_nothing_through_switches_that_work_and_fail(fronted, count, switches):
    fronted.serving("one")
    with StreamingClients(fronted.machine, fronted.port, count=count, model="active") as clients:
        for number in range(switches):
            before = clients.answers.total()
            while clients.answers.total() < before + count and not clients.failures:
                time.sleep(0.5)
            if number % 4 == 1:
                result = fronted.hostagent("switch", "broken", exit_code=4)
            else:
                result = fronted.hostagent("switch", "one" if fronted.active() == ["two"] else "two")
            assert not {"requests-cut", "requests-turned-away"} & set(codes(result))
        fronted.run("systemctl kill --signal=KILL hostagent; sleep 2; hostagent status")
    print(f"{switches} switches: {dict(clients.answers)}, {len(clients.failures)} failed")
    assert clients.failures == []
    assert set(clients.answers) == {"one", "two"}


@pytest.mark.system
def test_it_has_no_privilege_and_no_way_to_the_control_socket(fronted):
    status = fronted.run("cat /proc/$(systemctl show -P MainPID hostagent-gateway@main)/status").stdout
    assert "Uid:\t0" not in status and "CapBnd:\t0000000000000000" in status
    curl = "setpriv --reuid=hostagent-gateway --regid=hostagent-gateway --clear-groups curl -s --unix-socket"
    assert fronted.run(f"{curl} /run/hostagent.sock http://x/v1/status", check=False).returncode == 7
    assert "unknown-route" in fronted.run(f"{curl} /run/hostagent-wake.sock -d{{}} http://x/v1/stop").stdout
    assert (
        "not-on-request"
        in fronted.run(f"""{curl} /run/hostagent-wake.sock -d'{{"profile":"b"}}' x/v1/start""").stdout
    )


@pytest.mark.matrix
def test_for_an_ordinary_user_a_request_starts_the_model_and_idleness_stops_it(rootless):
    side = {"port": 8101, "gateway": True, "start": "on-demand", "idle": "5s", "default": "sleepy"}
    rootless.write_profile("sleepy", llama("sleepy", group="side"))
    rootless.write_profile("host", {"port": rootless.port, "groups": {"side": side}})
    rootless.eventually("curl -sf 127.0.0.1:8101/health")
    assert "sleepy" not in rootless.active()

    assert rootless.answering(port=8101) == "sleepy"
    rootless.eventually(
        "curl -s 127.0.0.1:8101/health 127.0.0.1:8101/metrics; "
        "hostagent history -n 1 | grep 'idle side.*done'"
    )
    assert "sleepy" not in rootless.active()


@pytest.mark.matrix
def test_after_a_reboot_without_the_daemon_the_model_is_reached_over_tls(fronted):
    fronted.run(
        """openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
        -keyout /root/tls.key -out /root/tls.crt"""
    )
    fronted.write_profile(
        "host", {"gateway": {"tls": {"certificate": "/root/tls.crt", "key": "/root/tls.key"}}}
    )
    ask = "curl -sf --cacert /root/tls.crt https://127.0.0.1:8000/props"
    fronted.eventually(ask)
    fronted.run("systemctl disable hostagent.service")
    fronted.machine.reboot()
    try:
        fronted.eventually(ask)
        assert fronted.run("systemctl is-active hostagent", check=False).stdout.strip() == "inactive"
    finally:
        fronted.run("systemctl enable --now hostagent.service")


@pytest.mark.matrix
def test_two_models_and_two_sidecars_share_a_card_once_the_rare_one_is_smaller_and_on_demand(operator, gpu):
    operator.machine.write("/srv/nvml", CARD)
    operator.run("touch /srv/shared/gate; echo 200000 > /srv/shared/tokens")
    digest = {"port": 8011, "gateway": True, "start": "on-demand", "idle": "10s", "default": "digest"}
    groups = {"digest": digest, "reranker": {"port": 8012}, "speech": {"port": 8013}}
    profiles = {
        "primary": vllm(0.56),
        "reranker": sidecar(group="reranker", gpu_memory=0.04),
        "speech": sidecar(group="speech", gpu_memory=0.03),
    }
    operator.write_profile("host", {"groups": groups})
    for name, profile in profiles.items():
        operator.write_profile(name, profile)
        operator.hostagent("switch", name, "--wait")
    try:
        operator.write_profile("digest", vllm(0.38, group="digest", served_name="digest"))
        refusal = operator.run("curl -si --json '{}' 127.0.0.1:8011/v1/completions").stdout
        assert " 503 " in refusal and "101%" in refusal

        operator.write_profile("digest", vllm(0.34, group="digest", served_name="digest"))
        operator.hostagent("pull", "digest")
        assert operator.answering(port=8011) == "digest"
        operator.eventually("! systemctl is-active model@digest")
        assert operator.active() == list(profiles)
    finally:
        for group in groups:
            operator.hostagent("stop", "--group", group, "--wait")
        operator.run("cd /etc/hostagent; rm -f {host,primary,reranker,speech,digest}.yaml")
