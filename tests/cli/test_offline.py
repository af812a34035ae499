import subprocess
import sys

from tests.samples import VLLM, codes, write


def test_check_prints_file_and_line(cli, folder):
    write(folder, good=VLLM, bad={**VLLM, "contxt": 1})
    assert f"{folder}/bad.yaml:4: error: Unknown key contxt." in cli("check", exit_code=2).stdout
    assert "file broken" in cli("list").stdout
    assert cli("render", "good").stdout.startswith("# Written by hostagent.")
    assert cli("render", "bad", exit_code=2).stdout == ""


def test_a_missing_folder_or_daemon_is_said_plainly(cli, folder):
    assert codes(cli("--config", folder / "absent", "check", "--json", exit_code=2)) == ["no-configuration"]
    assert "enable --now hostagent.socket" in cli("status", exit_code=1).stderr


def test_offline_commands_load_nothing_of_the_daemon_s(folder):
    write(folder, x=VLLM)
    command = [sys.executable, "-X", "importtime", "-m", "hostagent", "--user", "render", "x"]
    timings = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "yaml" in imported
    assert not imported & {"gi", "pydbus", "podman", "pynvml", "huggingface_hub", "rich", "sqlite3"}
