import contextlib

import pytest

from tests.servers.host import NativeHost
from tests.xdg import empty_folders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A start takes a minute, so a module's tests share one host."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(home := tmp_path_factory.mktemp("host"))
        yield empty_folders(home, monkeypatch.setenv)


@pytest.fixture(scope="module")
def host(folder):
    with contextlib.closing(NativeHost()) as host:
        host.listen()
        yield host
