"""The daemon's memory, in SQLite: revisions, what is committed, measurements and history."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hostagent import codec
from hostagent.config.profile import ModelReference
from hostagent.findings import Failure, Finding
from hostagent.memory.needs import Measurement
from hostagent.records import Baseline, Episode, Fetched, Key, Rejection, Start, Switch
from hostagent.revision import Model, Revision
from hostagent.runtimes.base import Release

KEPT_SWITCHES = 5000
KEPT_EPISODES = 5000

# Entry N takes the database from version N to N + 1. A released entry is never edited.
MIGRATIONS = (
    """
    CREATE TABLE revisions (id TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE units (profile TEXT PRIMARY KEY, revision TEXT NOT NULL REFERENCES revisions);
    CREATE TABLE commitments (group_name TEXT PRIMARY KEY, revision TEXT NOT NULL REFERENCES revisions);
    CREATE TABLE switches (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        group_name TEXT NOT NULL,
        profile TEXT,
        outcome TEXT,
        body TEXT NOT NULL
    );
    CREATE INDEX switches_by_outcome ON switches (outcome);
    CREATE TABLE episodes (id INTEGER PRIMARY KEY AUTOINCREMENT, open_key TEXT UNIQUE, body TEXT NOT NULL);
    CREATE TABLE notes (kind TEXT, key TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, key));
    """,
)

T = TypeVar("T")


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._revisions: dict[str, Revision] = {}
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(path, check_same_thread=False)
            self._migrate()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def find_revision(self, revision_id: str | None) -> Revision | None:
        if revision_id and revision_id not in self._revisions:
            for (body,) in self._query("SELECT body FROM revisions WHERE id = ?", revision_id):
                self._revisions[revision_id] = codec.load(Revision, body)
        return self._revisions.get(revision_id or "")

    def units(self) -> dict[str, Revision]:
        """For each profile that has been pulled, the revision that its unit runs."""
        return self._revisions_by("SELECT profile, revision FROM units")

    def committed(self) -> dict[str, Revision]:
        """By group."""
        return self._revisions_by("SELECT group_name, revision FROM commitments")

    def set_unit(self, revision: Revision) -> None:
        with self._writing() as database:
            _set_unit(database, revision)

    def forget_unit(self, profile: str) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM units WHERE profile = ?", (profile,))

    def begin(self, switch: Switch) -> Switch:
        with self._writing() as database:
            row = (switch.group, switch.profile, codec.dump(switch))
            cursor = database.execute(
                "INSERT INTO switches (group_name, profile, body) VALUES (?, ?, ?)", row
            )
            switch = replace(switch, id=cursor.lastrowid or 0)
            _update(database, switch)
            database.execute("DELETE FROM switches WHERE id <= ?", (switch.id - KEPT_SWITCHES,))
        return switch

    def update(self, switch: Switch, target: Revision | None) -> None:
        with self._writing() as database:
            if target:
                _add_revision(database, target)
            _update(database, switch)

    def commit(self, switch: Switch, target: Revision | None) -> None:
        """The point of no return: records the step and makes the target the group's choice, at once."""
        with self._writing() as database:
            database.execute("DELETE FROM commitments WHERE group_name = ?", (switch.group,))
            if target:
                _set_unit(database, target)
                database.execute("INSERT INTO commitments VALUES (?, ?)", (switch.group, target.id))
            _update(database, switch)

    def switch(self, switch_id: int) -> Switch | None:
        return next(iter(self._switches("id = ?", switch_id)), None)

    def in_flight(self) -> list[Switch]:
        return self._switches("outcome IS NULL")

    def history(self, limit: int, profile: str | None = None) -> list[Switch]:
        """The newest first."""
        return self._switches("coalesce(?, profile) IS profile", profile, limit=limit)

    def last_start_s(self, profile: str) -> float | None:
        timed = "profile = ? AND outcome = 'done' AND json_extract(body, '$.start_s') IS NOT NULL"
        return next((switch.start_s for switch in self._switches(timed, profile, limit=1)), None)

    def committed_before(self, group: str, current: Revision | None) -> Revision | None:
        """The group's latest committed revision other than `current`."""
        other = "group_name = ? AND outcome = 'done' AND json_extract(body, '$.revision') != ?"
        found = self._switches(other, group, current.id if current else "", limit=1)
        return self.find_revision(found[0].revision) if found else None

    def model(self, reference: ModelReference, weight_format: str | None) -> Model | None:
        return self._note(Model, "model", f"{weight_format} {codec.dump(reference)}")

    def set_model(self, model: Model, weight_format: str | None) -> None:
        self._set_note("model", f"{weight_format} {codec.dump(model.reference)}", model)

    def release(self, runtime: str, image_id: str) -> Release | None:
        return self._note(Release, "release", f"{runtime} {image_id}")

    def set_release(self, runtime: str, image_id: str, release: Release) -> None:
        self._set_note("release", f"{runtime} {image_id}", release)

    def start(self, profile: str) -> Start | None:
        return self._note(Start, "start", profile)

    def set_start(self, profile: str, start: Start) -> None:
        self._set_note("start", profile, start)

    def measurement(self, key: str) -> Measurement | None:
        return self._note(Measurement, "measurement", key)

    def set_measurement(self, key: str, measurement: Measurement) -> None:
        self._set_note("measurement", key, measurement)

    def baseline(self, profile: str) -> Baseline | None:
        return self._note(Baseline, "baseline", profile)

    def set_baseline(self, profile: str, baseline: Baseline) -> None:
        self._set_note("baseline", profile, baseline)

    def rejection(self, profile: str, image_id: str) -> Rejection | None:
        return self._note(Rejection, "rejection", f"{profile} {image_id}")

    def set_rejection(self, profile: str, image_id: str, rejection: Rejection | None) -> None:
        self._set_note("rejection", f"{profile} {image_id}", rejection)

    def fetched(self) -> list[Fetched]:
        return self._notes(Fetched, "fetched")

    def add_fetched(self, item: Fetched) -> None:
        self._set_note("fetched", item.id, item)

    def forget_fetched(self, item: Fetched) -> None:
        self._set_note("fetched", item.id, None)

    def client_keys(self) -> list[Key]:
        return self._notes(Key, "key")

    def set_key(self, key: Key) -> None:
        self._set_note("key", key.sha256, key)

    def open_episode(self, key: str, finding: Finding, now: float, lasts_until: float) -> Episode:
        """Or renews the one that is open."""
        earlier = next(iter(self._episodes("open_key = ?", key)), None)
        episode = Episode(key, finding, earlier.opened_at if earlier else now, lasts_until)
        with self._writing() as database:
            upsert = (
                "INSERT INTO episodes (open_key, body) VALUES (?, "
                "?) ON CONFLICT (open_key) DO UPDATE SET body = excluded.body"
            )
            database.execute(upsert, (key, codec.dump(episode)))
            old = "open_key IS NULL AND id <= (SELECT max(id) FROM episodes) - ?"
            database.execute(f"DELETE FROM episodes WHERE {old}", (KEPT_EPISODES,))
        return episode

    def clear_episode(self, key: str, now: float) -> None:
        for episode in self._episodes("open_key = ?", key):
            with self._writing() as database:
                row = (codec.dump(replace(episode, cleared_at=now)), key)
                database.execute("UPDATE episodes SET open_key = NULL, body = ? WHERE open_key = ?", row)

    def open_episodes(self) -> list[Episode]:
        return self._episodes("open_key IS NOT NULL")

    def episodes(self, limit: int, profile: str | None = None) -> list[Episode]:
        """The newest first."""
        return self._episodes(
            "?1 IS NULL OR json_extract(body, '$.finding.profile') = ?1", profile, limit=limit
        )

    def _episodes(self, condition: str, *parameters: object, limit: int = -1) -> list[Episode]:
        rows = self._query(
            f"SELECT body FROM episodes WHERE {condition} ORDER BY id DESC LIMIT ?", *parameters, limit
        )
        return [codec.load(Episode, body) for (body,) in rows]

    def _revisions_by(self, query: str) -> dict[str, Revision]:
        return {
            key: found
            for key, revision_id in self._query(query)
            if (found := self.find_revision(revision_id))
        }

    def _note(self, kind_of_value: type[T], kind: str, key: str) -> T | None:
        rows = self._query("SELECT body FROM notes WHERE kind = ? AND key = ?", kind, key)
        return codec.load(kind_of_value, rows[0][0]) if rows else None

    def _notes(self, kind_of_value: type[T], kind: str) -> list[T]:
        return [
            codec.load(kind_of_value, body)
            for (body,) in self._query("SELECT body FROM notes WHERE kind = ?", kind)
        ]

    def _set_note(self, kind: str, key: str, value: object) -> None:
        with self._writing() as database:
            database.execute("DELETE FROM notes WHERE kind = ? AND key = ?", (kind, key))
            if value is not None:
                database.execute("INSERT INTO notes VALUES (?, ?, ?)", (kind, key, codec.dump(value)))

    def _switches(self, condition: str, *parameters: object, limit: int = -1) -> list[Switch]:
        rows = self._query(
            f"SELECT body FROM switches WHERE {condition} ORDER BY id DESC LIMIT ?", *parameters, limit
        )
        return [codec.load(Switch, body) for (body,) in rows]

    def _query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock, self._explained():
            return self._connection.execute(statement, parameters).fetchall()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection:
            yield self._connection

    def _migrate(self) -> None:
        (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            message = f"{self._path} has format {version}, and this hostagent reads up to {len(MIGRATIONS)}."
            raise Failure.of("state-too-new", message, "Install the newer hostagent again.")
        self._connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
        )
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            code = "disk-full" if is_full else "state-unusable"
            raise Failure.of(
                code, f"Can't use {self._path}: {error}.", "Check that its disk has room."
            ) from error


def _add_revision(database: sqlite3.Connection, revision: Revision) -> None:
    database.execute("INSERT OR IGNORE INTO revisions VALUES (?, ?)", (revision.id, codec.dump(revision)))


def _set_unit(database: sqlite3.Connection, revision: Revision) -> None:
    _add_revision(database, revision)
    database.execute("INSERT OR REPLACE INTO units VALUES (?, ?)", (revision.profile, revision.id))


def _update(database: sqlite3.Connection, switch: Switch) -> None:
    row = (switch.profile, switch.outcome, codec.dump(switch), switch.id)
    database.execute("UPDATE switches SET profile = ?, outcome = ?, body = ? WHERE id = ?", row)
