"""An operator's first minutes, on a machine where only the package is installed. This module runs first."""

import json
import tarfile

import pytest

from tests.machine.operator import HAND_SCRIPT, Operator, llama
from tests.samples import codes

pytestmark = [pytest.mark.system, pytest.mark.portable]


@pytest.fixture(scope="module")
def newcomer(machine):
    machine.write("/root/run-model.sh", HAND_SCRIPT, mode="755")
    machine.run("/root/run-model.sh")
    newcomer = Operator(machine)
    newcomer.eventually("curl -sf 127.0.0.1:8000/health")
    yield newcomer
    machine.run("podman rm -f handmade handmade-before-hostagent; rm -f /etc/hostagent/*.yaml")


def test_installing_starts_nothing_and_brings_the_manual_and_the_completion(newcomer):
    assert newcomer.run("systemctl is-active hostagent", check=False).stdout.strip() == "inactive"
    assert newcomer.active() == []
    assert "take" in newcomer.run("zcat /usr/share/man/man1/hostagent{,-switch}.1.gz").stdout
    completion = """
        source /usr/share/bash-completion/completions/hostagent
        COMP_WORDS=(hostagent --config /usr/share/hostagent/profiles/cpu switch smol-8) COMP_CWORD=4
        _hostagent_completion hostagent; echo "${COMPREPLY[@]}"
    """
    assert newcomer.run(completion).stdout.strip() == "smol-8k"


def test_a_failed_takeover_gives_the_port_back_to_the_hand_started_container(newcomer):
    newcomer.run("systemctl start hostagent")
    newcomer.write_profile("broken", llama("broken", container="handmade", args=["--no-such-flag"]))
    refusal = newcomer.hostagent("switch", "broken", exit_code=3)
    assert codes(refusal)[:2] == ["port-taken", "takeover-offered"]
    assert "container handmade" in refusal["findings"][0]["message"]

    assert (
        newcomer.hostagent("switch", "broken", "--take-over", exit_code=4)["displaced"]["name"] == "handmade"
    )
    assert newcomer.answering() == "by-hand"
    newcomer.run("rm /etc/hostagent/broken.yaml")
    from_container = newcomer.hostagent("import", "--container", "handmade")["profile"]
    assert from_container == newcomer.hostagent("import", "/root/run-model.sh")["profile"]


def test_a_takeover_leaves_the_hand_started_container_stopped(newcomer):
    newcomer.run("systemctl enable hostagent; hostagent import --save run-model.sh")
    newcomer.hostagent("switch", "--take-over")

    assert newcomer.active() == newcomer.boot_choices() == ["handmade"]
    assert newcomer.answering() == "by-hand"
    assert newcomer.run("podman inspect -f '{{.State.Status}}' handmade").stdout.strip() == "exited"


def test_doctor_finds_a_drifted_unit_its_fix_works_and_its_report_has_no_secret(newcomer, tmp_path):
    newcomer.run("printf t0ps3cret | podman secret create --replace key -")
    newcomer.write_profile("keyed", llama("keyed", secrets={"LLAMA_API_KEY": "key"}, env={"X": "t0ps3cret"}))
    newcomer.eventually("systemctl cat model@keyed")
    newcomer.run("echo Nice=1 >> /etc/containers/systemd/model@handmade.container")
    result = newcomer.hostagent("doctor", "--report", "/root/report.tar.gz", exit_code=1)
    (drift,) = [it for it in result["findings"] if it["severity"] == "error"]
    assert drift["code"] == "unit-drifted"

    newcomer.run(drift["fix"])
    newcomer.eventually("! grep Nice /etc/containers/systemd/model@handmade.container")
    (tmp_path / "report").write_bytes(newcomer.machine.read("/root/report.tar.gz"))
    with tarfile.open(tmp_path / "report") as archive:
        files = {it.name.partition("/")[2]: archive.extractfile(it).read() for it in archive}
    assert json.loads(files["status.json"])["groups"][0]["profile"] == "handmade"
    assert b"keyed" in files["configuration.json"] and b"ready" in files["daemon.log"]
    assert b"t0ps3cret" not in b"".join(files.values())
