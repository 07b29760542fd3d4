"""Values kept in a temporary file, so that memory does not grow with their number."""

import json
import sqlite3
import weakref
from typing import Any


class Spool:
    """JSON values by key. SQLite deletes the file when it is closed, or when the process dies."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._run("CREATE TABLE spool (key PRIMARY KEY, value)")

    def __setitem__(self, key: int | str, value: Any) -> None:
        self._run("INSERT OR REPLACE INTO spool VALUES (?, ?)", key, json.dumps(value))

    def get(self, key: int | str) -> Any:
        found = self._run("SELECT value FROM spool WHERE key = ?", key)
        return found and json.loads(found[0])

    def _run(self, statement: str, *values: Any) -> Any:
        try:
            return self._database.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:
            raise OSError(
                f"cannot use a temporary file ({error}): set TMPDIR to a folder with room"
            ) from error
