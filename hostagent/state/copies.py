"""Copies of the database, for a backup and from one."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from hostagent.base import codec
from hostagent.findings import Invalid
from hostagent.revision import Revision
from hostagent.state.database import MIGRATIONS
from hostagent.state.records import STILL_TRYING

# The others tell of one host's files, images and running servers.
PORTABLE_NOTES = ("crash", "decoding", "baseline", "speeds", "pace", "measurement", "rejection", "upgrade")
PAST = {
    "revisions": "true",
    # No daemon should take up what another host had left unfinished.
    "switches": f"outcome IS NOT NULL AND body NOT LIKE '%{STILL_TRYING}%'",
    "episodes": "open_key IS NULL",
    "notes": f"kind IN {PORTABLE_NOTES}",
}
KEYS = {"notes": "kind IN ('key', 'key-use')"}


def snapshot(database: Path, copy: Path) -> None:
    """A plain copy of the file would lack whatever is still in its write-ahead log."""
    with _reading(database) as source, contextlib.closing(sqlite3.connect(copy)) as target:
        source.backup(target)
        target.execute("PRAGMA journal_mode = DELETE")


def committed_in(copy: Path) -> list[Revision]:
    with _reading(copy) as source:
        rows = source.execute(
            "SELECT body FROM commitments JOIN revisions ON revision = id ORDER BY group_name"
        )
        return [codec.load(Revision, body) for (body,) in rows]


def merge(copy: Path, database: sqlite3.Connection) -> bool:
    """Nothing that the database has is changed, so a key that was revoked since stays so."""
    is_new = not database.execute("SELECT 1 FROM switches").fetchone()
    with _reading(copy) as source:
        tables = [
            (table, source.execute(f"SELECT * FROM {table} WHERE {condition}").fetchall())
            for table, condition in (*KEYS.items(), *(PAST.items() if is_new else ()))
        ]
    for table, rows in tables:
        for row in rows:
            database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
    return is_new


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as source:
            if source.execute("PRAGMA user_version").fetchone()[0] > len(MIGRATIONS):
                message = "A newer hostagent wrote this database."
                raise Invalid.of("state-too-new", message, "Install that version, and try again.")
            yield source
    except (sqlite3.Error, ValueError) as error:
        message = f"Can't read the database {path}: {str(error).splitlines()[0]}."
        raise Invalid.of("state-unusable", message, "Use sudo, or take another backup.") from error
