"""Moving a host. `system/test_moving.py` does it with real Podman and a fresh machine."""

import contextlib
import io
import shutil
import tarfile

import pytest

from tests import samples
from tests.machine.vm import free_port
from tests.samples import codes
from tests.simulated_host import SimulatedHost
from tests.xdg import empty_folders


@pytest.fixture
def new_host(folder, tmp_path, monkeypatch):
    """Each has the same paths, and nothing of the one before."""

    def make():
        hosts.close()
        empty_folders(tmp_path, monkeypatch.setenv)
        host = hosts.enter_context(contextlib.closing(SimulatedHost()))
        for module in ("saving", "unpacking"):
            monkeypatch.setattr(f"hostagent.backup.{module}.Podman", lambda _: host.podman)
        (host.folder / "host.yaml").unlink()
        host.listen()
        return host

    with contextlib.ExitStack() as hosts:
        yield make


def test_a_new_host_gets_the_keys_the_history_and_the_very_revisions_that_ran(cli, new_host, hub, tmp_path):
    old, file = new_host(), tmp_path / "host.tar.gz"
    hub.repositories = {"org/m-GGUF": {"m-Q4_K_M.gguf": old.model.read_bytes()}}
    side = {"port": free_port(), "gateway": True, "start": "on-demand"}
    samples.write(old.folder, host={"port": old.port, "gateway": True, "groups": {"side": side}})
    old.podman.secrets["token"] = "hunter2"
    old.write(a={}, b={"model": "org/m-GGUF", "secrets": {"X": "token"}}, rare={"group": "side"})
    for name in ("a", "b", "rare"):
        old.ask("switch", name)
    revision, images = old.serving()["b"], old.podman.images
    for command in (("create", "ci"), ("create", "left"), ("revoke", "left")):
        cli("key", *command)
    old.write(b={"model": "org/m-GGUF", "context": 300})
    assert "doesn't hold the Podman secrets token" in cli("backup", tmp_path / "plain.tar.gz").stderr
    with tarfile.open(tmp_path / "plain.tar.gz") as archive:
        assert not any(b"hunter2" in archive.extractfile(member).read() for member in archive)
    cli("backup", "--with-secrets", file)
    assert (
        file.stat().st_mode & 0o777 == 0o600 and "exists already" in cli("backup", file, exit_code=3).stderr
    )

    new = new_host()
    shutil.rmtree(tmp_path / "hub")
    assert "podman load" in cli("restore", file, exit_code=1).stderr
    new.podman.images = images
    cli("restore", file)
    assert new.serving() == {"b": revision}, "the edit that was never applied stays so"
    assert [group["committed"] for group in cli("status", "--json")["groups"]] == ["b", "rare"]
    assert [*new.parts.gateways.door("main").table().key_names.values()] == ["ci"]
    assert cli("history", "1", "--json")["profile"] == "a" and new.podman.secrets == {"token": "hunter2"}

    cli("key", "revoke", "ci")
    new.write(a={"context": 400})
    assert "a.yaml differ" in cli("restore", file, exit_code=3).stderr
    cli("restore", file, "--overwrite")
    assert "400" in (new.folder / "a.yaml.bak").read_text()
    assert not new.parts.gateways.door("main").table().key_hashes, "a key that was revoked stays so"


def archive_of(contents):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for name, content in contents.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "file-unreadable"),
        (archive_of({"notes.txt": b"hello"}), "file-unreadable"),
        (archive_of({"manifest.json": b'{"format": 1}', "state.db": bytes(9999)})[:-30], "file-unreadable"),
        (archive_of({"manifest.json": b'{"format": 2}'}), "state-too-new"),
        (
            archive_of(
                {"manifest.json": b'{"format": 1}', "state.db": b"?" * 999, "configuration/x.yaml": b""}
            ),
            "state-unusable",
        ),
    ],
    ids=["empty", "another archive", "cut short", "newer", "damaged database"],
)
def test_a_file_that_is_no_whole_backup_changes_nothing(cli, new_host, tmp_path, content, code):
    host = new_host()
    (tmp_path / "backup").write_bytes(content)
    assert codes(cli("restore", tmp_path / "backup", "--json", exit_code=2)) == [code]
    assert not host.locations.restoring.exists() and not (host.folder / "x.yaml").exists()
