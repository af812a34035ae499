"""Drives hostagent in the test machine as an operator would."""

import json
import shlex
import subprocess
import time
from pathlib import Path

import yaml

from tests.machine.disk import USER
from tests.machine.images import LLAMA_IMAGE, PYTHON_IMAGE

HAND_SCRIPT = f"""#!/bin/bash
MODELS=/srv/models
podman rm -f handmade
podman run -d --name handmade --network host -v $MODELS:/models:ro,z -e LLAMA_API_KEY= \\
    {LLAMA_IMAGE} -m /models/tiny.gguf -c 512 -np 1 --alias by-hand --port 8000
"""


def llama(name, model="tiny", **settings):
    base = {"runtime": "llamacpp", "image": LLAMA_IMAGE, "model": f"/srv/models/{model}.gguf"}
    return {**base, "gpus": [], "context": 512, "slots": 1, "served_name": name, **settings}


def sidecar(**settings):
    return {
        "runtime": "container",
        "image": PYTHON_IMAGE,
        "entrypoint": ["python3", "/shared/sidecar.py"],
        "health": "http://localhost:8080/health",
        "volumes": ["/srv/shared:/shared:ro"],
        **settings,
    }


class Operator:
    port = 8000
    config = "/etc/hostagent"
    quadlets = "/etc/containers/systemd"
    units = "/etc/systemd/system"

    def __init__(self, machine):
        self.machine = machine
        machine.write("/srv/shared/sidecar.py", Path(__file__).with_name("sidecar.py").read_bytes())

    def run(self, script, **options):
        return self.machine.run(script, **options)

    def write_profile(self, name, settings):
        text = yaml.safe_dump(settings, allow_unicode=True)
        self.run(f"cd {self.config}; cat > .draft; mv .draft {name}.yaml", stdin=text.encode())

    def serving(self, name):
        if self.active() != [name] or self.boot_choices() != [name]:
            self.hostagent("switch", name, "--wait")
        return self

    def hostagent(self, *arguments, exit_code=0):
        """The command's JSON."""
        result = self.run(shlex.join(["hostagent", *arguments, "--json"]), check=False)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return json.loads(result.stdout)

    def begin(self, *arguments, until):
        """Starts a command, and returns it once it has printed `until`."""
        script = f"echo $$ >&2; exec {shlex.join(['hostagent', *arguments, '--json'])}"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = subprocess.Popen(self.machine.ssh_command(script), text=True, **pipes)
        command.guest_pid = int(command.stderr.readline())
        assert any(until in line for line in command.stderr), command.stdout.read()
        return command

    def start_registry(self):
        self.run(
            "systemctl is-active registry || systemd-run --unit registry docker-registry serve "
            "/etc/docker/registry/config.yml"
        )
        self.eventually("curl -s 127.0.0.1:5000")

    def publish(self, base, tag, *variables):
        """Moves a tag in the registry to the base image with these variables, and keeps no copy."""
        changes = shlex.join(f"--change=ENV {variable}" for variable in variables)
        self.run(
            f"""
            podman create --name draft {base} true
            podman commit --quiet {changes} draft localhost/draft
            podman push --quiet --compression-level=1 localhost/draft {tag}
            podman rm draft; podman rmi localhost/draft
            """,
            timeout_s=900,
        )

    def http(self, path, body=None, port=None, key=None):
        data = ["--json", json.dumps(body)] if body else []
        data += ["--oauth2-bearer", key] if key else []
        return json.loads(
            self.run(shlex.join(["curl", "-sSf", *data, f"127.0.0.1:{port or self.port}{path}"])).stdout
        )

    def answering(self, port=None, key=None):
        """The name of the model that produces a token."""
        answer = self.http(
            "/v1/completions", {"prompt": "Hi", "max_tokens": 1, "ignore_eos": True}, port, key
        )
        assert answer["usage"]["completion_tokens"] == 1
        return answer["model"]

    def active(self):
        listing = self.run("systemctl list-units --plain --no-legend --state=active,activating 'model@*'")
        return [line.split()[0][len("model@") : -len(".service")] for line in listing.stdout.splitlines()]

    def unit_property(self, profile, name):
        return self.run(f"systemctl show -P {name} model@{profile}").stdout.strip()

    def boot_choices(self):
        found = self.run(
            f"grep -l '^WantedBy=' {self.quadlets}/model@* {self.units}/model@*.service", check=False
        ).stdout
        return [Path(path).stem.partition("@")[2] for path in found.split()]

    def eventually(self, script, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        while self.run(script, check=False).returncode:
            assert time.monotonic() < deadline, f"never came true: {script}"
            time.sleep(1)


class Rootless(Operator):
    user = USER
    port = 8100
    config = "~/.config/hostagent"
    quadlets = "~/.config/containers/systemd"
    units = "~/.config/systemd/user"

    def __init__(self, machine):
        super().__init__(machine)
        machine.run(f"loginctl enable-linger {USER}; systemctl start user@$(id -u {USER})")

    def run(self, script, **options):
        login = "set -e; cd; export XDG_RUNTIME_DIR=/run/user/$UID; "
        login += 'systemctl() { command systemctl --user "$@"; }'
        as_user = f"setpriv --reuid={USER} --regid={USER} --init-groups --reset-env"
        return self.machine.run(f"{as_user} bash -c {shlex.quote(f'{login}; {script.strip()}')}", **options)
