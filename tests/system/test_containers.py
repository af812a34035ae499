"""What reaches a real container, and which image it is."""

import pytest

from tests.machine.images import PYTHON_IMAGE
from tests.machine.operator import llama, sidecar
from tests.samples import codes

pytestmark = pytest.mark.matrix

AWKWARD = [
    '{"method": "draft_model", "n": 5}',
    "it's",
    " two  spaces ",
    "%h %% 100%",
    "$HOME",
    "${HOME} $$ $",
    "back\\slash\\",
    "\\n\\x41\\;",
    "one\n[Service]\nExecStartPre=/bin/false\n",
    "tab\tand\rreturn",
    "naïve 模型 🙂\u00a0\u2028",
    "# not a comment",
    "; not the end",
    "--flag=",
    "'",
    '"',
]


@pytest.mark.system
def test_arguments_variables_secrets_and_paths_arrive_unchanged(host):
    folder = "/srv/odd 100% $HOME é"
    host.run(f"mkdir -p '{folder}'; cp /srv/shared/sidecar.py '{folder}/a b%h$x.py'")
    host.run("printf s3cret-value | podman secret create --replace token -")
    env = {**{f"V{number}": text for number, text in enumerate(AWKWARD)}, "EMPTY": ""}
    profile = sidecar(
        args=AWKWARD,
        env=env,
        secrets={"TOKEN": "token"},
        volumes=[f"{folder}:/in %n:ro"],
        entrypoint=["python3", "/in %n/a b%h$x.py"],
    )
    host.write_profile("awkward", profile)
    host.hostagent("switch", "awkward")

    seen = host.http("/")
    assert seen["args"] == AWKWARD
    assert {name: seen["env"][name] for name in [*env, "TOKEN"]} == {**env, "TOKEN": "s3cret-value"}
    places = "systemctl cat model@awkward; journalctl -b; find /var/lib/hostagent -type f -exec cat {} +"
    assert "s3cret-value" not in host.run(places).stdout


def test_a_server_with_an_api_key_is_verified_with_it_on_the_host_s_network(host):
    host.run("printf k3y | podman secret create --replace key -")
    host.write_profile("keyed", llama("keyed", secrets={"LLAMA_API_KEY": "key"}, network="host"))
    assert host.hostagent("switch", "keyed")["outcome"] == "done"
    assert host.run("curl -s -o /dev/null -w '%{http_code}' 127.0.0.1:8000/props").stdout == "401"
    assert "127.0.0.1:8000" in host.run("ss -ltn").stdout


def test_a_moved_tag_changes_nothing_until_a_switch_and_a_rollback_survives_a_prune(host):
    tag = "localhost:5000/sidecar:nightly"
    host.start_registry()
    host.publish(PYTHON_IMAGE, tag, "EDITION=first")
    host.write_profile("nightly", sidecar(image=tag))
    host.hostagent("switch", "nightly")
    assert "Image=localhost:5000/sidecar@sha256:" in host.hostagent("render", "nightly")["unit"]

    host.publish(PYTHON_IMAGE, tag, "EDITION=second")
    assert codes(host.hostagent("pull", "nightly")) == ["revision-pending"]
    host.run("systemctl restart model@nightly")
    assert host.http("/")["env"]["EDITION"] == "first"
    host.hostagent("switch", "nightly")
    assert host.http("/")["env"]["EDITION"] == "second"

    host.write_profile("absent", sidecar(image="localhost:5000/sidecar:absent"))
    assert codes(host.hostagent("switch", "absent", exit_code=3)) == ["image-missing"]
    host.run("systemctl stop registry; podman image prune -f; rm /etc/hostagent/absent.yaml")
    host.hostagent("rollback")
    assert host.http("/")["env"]["EDITION"] == "first"
