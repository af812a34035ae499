import re

from tests.samples import codes


def test_init_lists_the_gpus_and_never_overwrites(cli, folder, gpus):
    gpus("gpu 23034 500", "gpu 23034 500", "gpu 4096 300")
    cli("init")
    text = (folder / "host.yaml").read_text()
    assert "memory: 22.01 GiB, count: 2}" in text and "count: 1}" in text
    assert cli("check", "--json")["findings"] == []

    assert codes(cli("init", "--example", "cpu", "--json", exit_code=3)) == ["file-exists"]
    assert [(it.name, it.read_text()) for it in folder.iterdir()] == [("host.yaml", text)]


def test_every_commented_setting_is_valid(cli, folder):
    assert codes(cli("init", "--json")) == ["nvml-unavailable"]
    file = folder / "host.yaml"
    file.write_text(re.sub(r"(?m)^#(?!default)(?=\w|  )", "", file.read_text()))
    assert "\nreserved:\n" in (folder / "host.yaml").read_text()
    assert cli("check", "--json")["findings"] == []


def test_an_example_host_is_copied(cli):
    assert "Did you mean rhel-ai?" in cli("init", "--example", "rhelai", exit_code=2).stderr
    cli("init", "--example", "rhel-ai")
    assert cli("check", "--json")["profiles"] == ["g8b-fp8-spec-128k", "g8b-spec-128k"]
