"""The budget and the watch on real systemd and Podman, with stand-ins for NVML and vLLM."""

import pytest

from hostagent.base.sizes import GIB, MIB
from tests.machine.gpu import CARD, vllm
from tests.machine.operator import llama
from tests.samples import codes

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def host(operator, gpu):
    """Serves `primary`, which takes 0.6 of the GPU."""
    operator.machine.write("/srv/nvml", CARD)
    operator.write_profile("host", {"groups": {"side": {"port": 8001}}, "watch": {"interval": "2s"}})
    operator.write_profile("primary", vllm(0.6))
    operator.hostagent("switch", "primary", "--wait")
    yield operator
    operator.hostagent("stop", "--group", "side")
    operator.run("cd /etc/hostagent; rm -f host.yaml primary.yaml digest.yaml on-gpu.yaml /srv/nvml")


def until_finding(host, code, is_open=True):
    host.eventually(f"{'' if is_open else '! '}hostagent status | grep -q '\\[{code}\\]'")


@pytest.mark.system
def test_a_start_is_attributed_by_cgroup_and_measured(host):
    host.eventually("hostagent plan primary | grep -q measured")
    (profile,) = host.hostagent("plan", "primary")["profiles"]
    assert (profile["source"], profile["weights_bytes"]) == ("measured", 3 * GIB)
    status = host.hostagent("status")
    assert status["groups"][0]["version"] == "0.28.0"
    assert [(it["profile"], it["used_bytes"]) for it in status["gpus"][0]["processes"]] == [
        ("primary", 14400 * MIB)
    ]
    assert host.hostagent("diagnose")["attention_backend"] == "flashinfer"


def test_an_overclaim_is_refused_and_servers_that_share_the_gpu_start_in_turn(host):
    host.write_profile("digest", vllm(0.41, group="side"))
    assert codes(host.hostagent("switch", "digest", exit_code=3)) == ["gpu-overclaimed"]
    host.write_profile("digest", vllm(0.3, group="side"))
    host.hostagent("switch", "digest")

    # As at boot, both jobs are queued at once. The second run gets a smaller cache.
    host.run(
        "systemctl stop model@primary model@digest; rm /srv/shared/gate; echo 90000 > /srv/shared/tokens"
    )
    host.run("systemctl start --no-block model@digest model@primary")
    host.eventually("test $(systemctl show -P SubState model@digest) = start-post")
    assert host.unit_property("primary", "ActiveState") == "inactive"
    host.run("touch /srv/shared/gate")
    host.eventually(
        "hostagent status | grep -q 'primary has a KV cache of 90,000 tokens; its last start had 200,000'"
    )


def test_a_stranger_is_reported_across_a_restart_and_a_hanging_nvml_and_never_killed(host):
    rename = "open('/proc/self/comm', 'w').write('gpu:0:900'); import time; time.sleep(900)"
    host.run(f'systemd-run --unit stranger python3 -c "{rename}"')
    until_finding(host, "gpu-stranger")
    assert "code=gpu-stranger" in host.run("journalctl -u hostagent -p warning").stdout

    host.run("echo hang >> /srv/nvml; systemctl restart hostagent")
    until_finding(host, "nvml-unavailable")
    assert "gpu-stranger" in codes(host.hostagent("status"))
    host.machine.write("/srv/nvml", CARD)
    host.run("systemctl is-active stranger; systemctl stop stranger")
    until_finding(host, "gpu-stranger", is_open=False)
    assert "nvml-unavailable" not in codes(host.hostagent("status"))


def test_a_real_llama_server_without_cuda_is_caught_serving_from_the_cpu(host):
    host.write_profile("on-gpu", llama("on-gpu", gpus=[0]))
    assert "serving-from-cpu" in codes(host.hostagent("switch", "on-gpu"))
    until_finding(host, "serving-from-cpu")


@pytest.mark.system
def test_an_xid_in_the_kernel_s_log_reaches_the_daemon_inside_its_sandbox(host):
    # The journal takes the first word of what a program writes here for the program's name.
    host.run(
        "echo '<4>kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.' > /dev/kmsg"
    )
    until_finding(host, "gpu-xid")
    # It would stay in view of the other tests for a day.
    forget = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript('DELETE FROM episodes')"
    host.run(f'python3 -c "{forget}" /var/lib/hostagent/state.db; systemctl restart hostagent')
