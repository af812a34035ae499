import pytest

from tests.injection import Injector
from tests.xdg import empty_folders


@pytest.fixture
def injector(monkeypatch):
    (injector := Injector()).install(monkeypatch)
    return injector


@pytest.fixture
def fresh_folders(tmp_path, monkeypatch):
    """Empties the XDG folders, for a test that needs many hosts."""
    return lambda: empty_folders(tmp_path, monkeypatch.setenv)
