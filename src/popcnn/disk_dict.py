"""A dictionary with an entry for each of millions of files, in constant memory."""

from __future__ import annotations

import os
import sqlite3
import weakref


class DiskDict:
    """From text to text. SQLite moves it to a temporary file when it outgrows a small cache."""

    def __init__(self) -> None:
        self._store = sqlite3.connect("", check_same_thread=False)  # any thread may finalise it
        weakref.finalize(self, self._store.close)
        self._store.execute("PRAGMA cache_size = -1024")  # KiB
        self._store.execute("CREATE TABLE entries (key PRIMARY KEY, value) WITHOUT ROWID")

    def get(self, key: str) -> str | None:
        row = self._execute("SELECT value FROM entries WHERE key = ?", key).fetchone()
        return os.fsdecode(row[0]) if row else None

    def __setitem__(self, key: str, value: str) -> None:
        self._execute("REPLACE INTO entries VALUES (?, ?)", key, value)

    def _execute(self, statement: str, *texts: str) -> sqlite3.Cursor:
        try:  # as bytes, since a file's name need not be valid Unicode
            return self._store.execute(statement, [os.fsencode(text) for text in texts])
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep the files' names in a temporary file: {error}") from None
