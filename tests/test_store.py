import contextlib
import sqlite3

import pytest

from hostagent import store as storage
from hostagent.findings import Failure
from hostagent.records import Switch
from hostagent.store import Store
from tests.samples import VLLM, revision_of


def test_a_revision_comes_back_whole(tmp_path):
    revision = revision_of({**VLLM, "gpu_memory": "50%", "volumes": ["/a:/b:ro"], "env": {"A": "é\n"}})
    with contextlib.closing(Store(tmp_path / "state.db")) as store:
        store.set_unit(revision)
    with contextlib.closing(Store(tmp_path / "state.db")) as store:
        assert store.units() == {"x": revision}
        assert store.units()["x"].id == revision.id


def test_a_newer_database_is_refused_untouched(tmp_path):
    path = tmp_path / "state.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(Failure, match="has format 99"):
        Store(path)
    assert path.read_bytes() == before


def test_history_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "KEPT_SWITCHES", 3)
    with contextlib.closing(Store(tmp_path / "state.db")) as store:
        for _ in range(5):
            store.begin(Switch("stop", "main", None, "tester", 0))
        assert [switch.id for switch in store.history(10)] == [5, 4, 3]
