"""Gives the test machine a GPU and a vLLM image, both stand-ins."""

import json
from pathlib import Path

from tests.checkpoints import known_model, safetensors_header
from tests.machine.images import PYTHON_IMAGE
from tests.standins import nvml

CARD = "gpu 24500 500\nscan\n"
CDI = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "0", "containerEdits": {"env": ["GPU=0"]}}],
}


def vllm(fraction, **settings):
    return {
        "runtime": "vllm",
        "image": "localhost/vllm:latest",
        "model": "/srv/models/small",
        "context": "4k",
        "gpu_memory": fraction,
        "env": {
            "STANDIN_GPU_MIB": 24000,
            "STANDIN_KV_TOKENS": "/shared/tokens",
            "STANDIN_GATE": "/shared/gate",
        },
        "volumes": ["/srv/shared:/shared:ro"],
        **settings,
    }


def cuda_cdi(machine, has_devices):
    """A CDI file that brings CUDA's library under its versioned name, as NVIDIA's does."""
    machine.write("/srv/libcuda.so", nvml.cuda_library().read_bytes())
    library = {"hostPath": "/srv/libcuda.so", "containerPath": "/usr/lib64/libcuda.so.580.65.06"}
    devices = [{"path": "/dev/nvidiactl", "hostPath": "/dev/null"}] * has_devices
    return {
        **CDI,
        "containerEdits": {"mounts": [{**library, "options": ["ro", "bind"]}], "deviceNodes": devices},
    }


def install_gpu(operator):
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
    operator.run(
        f"""
        truncate -s +{size} /srv/models/small/model.safetensors; touch /srv/shared/gate
        podman create --name draft {PYTHON_IMAGE} true; podman cp /srv/image/. draft:/
        podman commit --quiet --change ENV=PYTHONPATH=/from-image draft localhost/vllm:latest; podman rm draft
        systemctl daemon-reload; systemctl restart hostagent
        """
    )
