"""The budget and the watch on real systemd and Podman, with stand-ins for NVML and vLLM."""

import json
from pathlib import Path

import pytest

from hostagent.sizes import GIB, MIB
from tests.checkpoints import known_model, safetensors_header
from tests.machine.images import PYTHON_IMAGE
from tests.machine.operator import llama
from tests.samples import codes
from tests.standins import nvml

pytestmark = pytest.mark.system

CARD = "gpu 24500 500\nscan\n"
CDI = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "0", "containerEdits": {"env": ["GPU=0"]}}],
}


def vllm(fraction, **settings):
    return {
        **{
            "runtime": "vllm",
            "image": "localhost/vllm:latest",
            "model": "/srv/models/small",
            "context": "4k",
        },
        "gpu_memory": fraction,
        "env": {
            "STANDIN_GPU_MIB": 24000,
            "STANDIN_KV_TOKENS": "/shared/tokens",
            "STANDIN_GATE": "/shared/gate",
        },
        "volumes": ["/srv/shared:/shared:ro"],
        **settings,
    }


@pytest.fixture(scope="module")
def host(operator):
    """Serves `primary`, which takes 0.6 of the GPU."""
    write = operator.machine.write
    write(f"/usr/lib/x86_64-linux-gnu/{nvml.NAME}", nvml.library().read_bytes())
    write("/srv/nvml", CARD)
    write(
        "/etc/systemd/system/hostagent.service.d/nvml.conf", "[Service]\nEnvironment=STANDIN_NVML=/srv/nvml\n"
    )
    write("/etc/cdi/nvidia.json", json.dumps(CDI))
    write("/srv/image/usr/bin/vllm", Path(nvml.__file__).with_name("vllm.py").read_bytes(), mode="755")
    write("/srv/image/usr/lib/python3.13/vllm-0.28.0.dist-info/METADATA", "Name: vllm\nVersion: 0.28.0\n")
    write("/srv/shared/tokens", "200000")
    config, size = known_model("llama-3.2-1b")
    write("/srv/models/small/config.json", json.dumps(config))
    write("/srv/models/small/model.safetensors", safetensors_header({"w": ("BF16", size)}))
    operator.write_profile("host", {"groups": {"side": {"port": 8001}}, "watch": {"interval": "2s"}})
    operator.write_profile("primary", vllm(0.6))
    operator.run(
        f"""
        truncate -s +{size} /srv/models/small/model.safetensors; touch /srv/shared/gate
        podman create --name draft {PYTHON_IMAGE} true; podman cp /srv/image/. draft:/
        podman commit --quiet draft localhost/vllm:latest; podman rm draft
        systemctl daemon-reload; systemctl restart hostagent
        """
    )
    operator.hostagent("switch", "primary", "--wait")
    yield operator
    operator.hostagent("stop", "--group", "side")
    operator.run("cd /etc/hostagent; rm -f host.yaml primary.yaml digest.yaml on-gpu.yaml /srv/nvml")


def until_finding(host, code, is_open=True):
    host.eventually(f"{'' if is_open else '! '}hostagent status | grep -q '\\[{code}\\]'")


def test_a_start_is_attributed_by_cgroup_and_measured(host):
    host.eventually("hostagent plan primary | grep -q measured")
    (profile,) = host.hostagent("plan", "primary")["profiles"]
    assert (profile["source"], profile["weights_bytes"]) == ("measured", 3 * GIB)
    status = host.hostagent("status")
    assert status["groups"][0]["version"] == "0.28.0"
    assert [(it["profile"], it["used_bytes"]) for it in status["gpus"][0]["processes"]] == [
        ("primary", 14400 * MIB)
    ]
    assert host.hostagent("diagnose")["attention_backend"] == "flash_attn"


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
