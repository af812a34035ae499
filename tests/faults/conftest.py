import shutil

import pytest

from tests.injection import Injector


@pytest.fixture
def injector(monkeypatch):
    (injector := Injector()).install(monkeypatch)
    return injector


@pytest.fixture
def fresh_folders(tmp_path, monkeypatch):
    """Empties the XDG folders, for a test that needs many hosts."""

    def empty():
        for variable, name in (("CONFIG_HOME", "c"), ("STATE_HOME", "s"), ("RUNTIME_DIR", "r")):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
            (tmp_path / name / ("hostagent" if name == "c" else "")).mkdir(parents=True)
            monkeypatch.setenv(f"XDG_{variable}", str(tmp_path / name))

    return empty
