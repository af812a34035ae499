import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.faults.busy_host import BusyHost
from tests.injection import Injector
from tests.xdg import empty_folders

RAM = Path("/dev/shm")


@pytest.fixture
def injector(monkeypatch):
    (injector := Injector()).install(monkeypatch)
    return injector


@pytest.fixture
def fresh_folders(tmp_path, monkeypatch):
    """Empties the XDG folders, for a test that needs many hosts. That is much faster in RAM."""
    has_room = RAM.is_dir() and shutil.disk_usage(RAM).free > 2**30
    with tempfile.TemporaryDirectory(dir=RAM if has_room else tmp_path) as root:
        yield lambda: empty_folders(Path(root), monkeypatch.setenv)


@pytest.fixture
def new_host(fresh_folders, injector, gpus, monkeypatch):
    gpus("gpu 24500 500")

    @functools.lru_cache(maxsize=1)
    def prepare(kind):
        fresh_folders()
        return BusyHost(injector, monkeypatch, kind)

    def make(kind="plain"):
        (host := prepare(kind)).rewind()
        return contextlib.closing(host)

    return make
