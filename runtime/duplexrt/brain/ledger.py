"""The SQLite record of tasks. After a crash, it shows that a request may not have been finished.

A project is one conversation. Its text is stored only if `brain.memory` is on; otherwise the rows hold IDs and
statuses, and are deleted when the conversation ends.
"""

import fcntl
import logging
import sqlite3
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from duplexrt.errors import DuplexError

FORMAT_VERSION = 1
MAX_TASKS = 500  # the oldest finished tasks beyond this count are deleted
MAX_ROWS_PER_TASK = 20  # in each table that references a task
MAX_EVENT_CHARACTERS = 1000
BUSY_TIMEOUT_S = 0.02  # writes run on the supervisor thread, so they must not wait long for a lock
RETRY_INTERVAL_S = 1
MAX_PENDING_TRANSACTIONS = 10_000  # the oldest beyond this count are dropped
# With `synchronous = NORMAL` no write waits for the disk, and writes still survive a process crash.
PRAGMAS = ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON", "foreign_keys = ON")
log = logging.getLogger("duplexrt")

SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS projects (id TEXT PRIMARY KEY, owner TEXT, remembered INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS tasks (
    id TEXT PRIMARY KEY, project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE,
    request TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'running', result TEXT NOT NULL DEFAULT '');
CREATE TABLE IF NOT EXISTS runs (
    id TEXT PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE, lane TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS worker_events (
    task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE, kind TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS deliveries (
    id TEXT PRIMARY KEY, task TEXT NOT NULL REFERENCES tasks ON DELETE CASCADE,
    topic TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'pending');
CREATE TABLE IF NOT EXISTS untold_losses (id INTEGER PRIMARY KEY);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# An expression over a row of `tasks`: the bound text if the task's project is remembered, or else an empty string.
STORED_TEXT = (
    "CASE WHEN (SELECT remembered FROM projects WHERE projects.id = tasks.project) THEN ? ELSE '' END"
)

Statement = tuple[str, Sequence[object]]


def generate_id() -> str:
    return uuid.uuid4().hex


class Ledger:
    """Thread-safe, and several processes may share one file.

    No storage failure is raised. While the file is locked or the disk is full, writes are queued and retried. A
    damaged file is renamed and replaced.
    """

    def __init__(self, path: Path) -> None:
        """Open the ledger. Raises DuplexError if `path` is another application's database or has a newer format."""
        self._path = path
        self._lock = threading.RLock()
        self._owner_id = generate_id()
        self._lock_file: IO[str] | None = None  # locked for as long as this process is alive
        self._database: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._pending_transactions: deque[Sequence[Statement]] = deque(maxlen=MAX_PENDING_TRANSACTIONS)
        self._needs_checkpoint = self._is_failing = self._is_closed = False
        self._retry_timer: threading.Timer | None = None
        with suppress(sqlite3.Error, OSError):  # `flush` tries again, and handles these
            self._open_database()
        self.flush()

    def close(self) -> None:
        with self._lock:
            self.flush()
            self._is_closed = True
            if self._retry_timer:
                self._retry_timer.cancel()
            self._close_database()
            if self._lock_file:
                with closing(self._lock_file), suppress(OSError):
                    self._get_lock_path(self._owner_id).unlink()

    @property
    def has_unreported_crash(self) -> bool:
        """Whether a process died with a running task or an unspoken result, and no user has been told."""
        return bool(self._fetch_rows("SELECT 1 FROM untold_losses"))

    def mark_crash_reported(self) -> None:
        self._write_transaction(("DELETE FROM untold_losses", ()))

    def add_task(self, project_id: str, is_remembered: bool, task_id: str, request: str) -> None:
        self._write_transaction(
            ("INSERT OR IGNORE INTO projects VALUES (?, ?, ?)", (project_id, self._owner_id, is_remembered)),
            (
                "INSERT INTO tasks (id, project, request) VALUES (?, ?, ?)",
                (task_id, project_id, request if is_remembered else ""),
            ),
            (
                "DELETE FROM tasks WHERE status != 'running'"
                " AND rowid NOT IN (SELECT rowid FROM tasks ORDER BY rowid DESC LIMIT ?)",
                (MAX_TASKS,),
            ),
            ("DELETE FROM projects WHERE id NOT IN (SELECT project FROM tasks)", ()),
        )

    def add_run(self, task_id: str, run_id: str, lane: str) -> None:
        self._add_row("runs", task_id, id=run_id, lane=lane)

    def add_event(self, task_id: str, kind: str, text: str) -> None:
        self._add_row("worker_events", task_id, kind=kind, text=text[:MAX_EVENT_CHARACTERS])

    def add_delivery(self, task_id: str, delivery_id: str, topic: str) -> None:
        self._add_row("deliveries", task_id, id=delivery_id, topic=topic)

    def end_delivery(self, delivery_id: str, status: str) -> None:
        self._write_transaction(("UPDATE deliveries SET status = ? WHERE id = ?", (status, delivery_id)))

    def end_task(self, task_id: str, status: str, result: str) -> None:
        self._write_transaction(
            (f"UPDATE tasks SET status = ?, result = {STORED_TEXT} WHERE id = ?", (status, result, task_id))
        )

    def get_remembered_results(self) -> list[tuple[str, str]]:
        """Return the completed requests of closed projects with their results, oldest first."""
        return self._fetch_rows(
            "SELECT request, result FROM tasks JOIN projects ON project = projects.id"
            " WHERE status = 'completed' AND owner IS NULL ORDER BY tasks.rowid"
        )

    def close_project(self, project_id: str) -> None:
        """Delete the project's rows, except for the completed tasks of a remembered project."""
        with self._lock:
            self._write_transaction(*_build_close_statements(project_id))
            self._needs_checkpoint = True  # the write-ahead log holds a copy of the deleted text
            if not self._is_failing:
                self.flush()

    def flush(self) -> None:
        """Apply the queued writes and any pending checkpoint. Whatever fails is retried on a timer thread."""
        with self._lock:
            if self._is_closed:
                return
            self._commit_pending_transactions()
            if self._needs_checkpoint and self._database and not self._is_failing:
                with self._handle_storage_errors():
                    is_blocked = self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
                    self._needs_checkpoint = bool(is_blocked)
            if self._needs_checkpoint:
                self._schedule_retry()

    def _add_row(self, table: str, task_id: str, **values: str) -> None:
        placeholders = ", ".join(STORED_TEXT if column == "text" else "?" for column in values)
        self._write_transaction(
            (
                f"INSERT INTO {table} (task, {', '.join(values)}) SELECT id, {placeholders} FROM tasks WHERE id = ?",
                (*values.values(), task_id),
            ),
            (
                f"DELETE FROM {table} WHERE rowid IN"
                f" (SELECT rowid FROM {table} WHERE task = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (task_id, MAX_ROWS_PER_TASK),
            ),
        )

    def _write_transaction(self, *statements: Statement) -> None:
        with self._lock:
            self._pending_transactions.append(statements)
            if not (self._is_failing or self._is_closed):
                self._commit_pending_transactions()

    def _commit_pending_transactions(self) -> None:
        with self._handle_storage_errors():
            database = self._database or self._open_database()
            while self._pending_transactions:
                with suppress(sqlite3.IntegrityError, UnicodeError):  # a retry would fail in the same way
                    _execute_transaction(database, self._pending_transactions[0])
                self._pending_transactions.popleft()
            self._is_failing = False

    def _fetch_rows(self, query: str) -> list[Any]:
        with self._lock, self._handle_storage_errors():
            if self._database:
                return self._database.execute(query).fetchall()
        return []

    @contextmanager
    def _handle_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, DuplexError) as error:
            # SQLITE_CORRUPT or SQLITE_NOTADB; other codes are subclasses.
            if type(error) is sqlite3.DatabaseError:
                with self._handle_storage_errors():
                    self._rename_damaged_file(error)
                    return  # the next write creates a new file
            if not self._is_failing:
                log.warning("cannot use the task ledger %s, and will retry: %s", self._path, error)
            self._is_failing = True
            self._schedule_retry()

    def _schedule_retry(self) -> None:
        def retry_flush() -> None:
            with self._lock:
                self._retry_timer = None
                self.flush()

        if not self._retry_timer:
            self._retry_timer = threading.Timer(RETRY_INTERVAL_S, retry_flush)
            self._retry_timer.name, self._retry_timer.daemon = "duplexrt-ledger", True
            self._retry_timer.start()

    def _open_database(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        self._inode = self._path.stat().st_ino
        with ExitStack() as cleanup_on_error:
            database = sqlite3.connect(self._path, BUSY_TIMEOUT_S, check_same_thread=False)
            cleanup_on_error.callback(database.close)
            self._check_format(database)
            for pragma in PRAGMAS:
                database.execute(f"PRAGMA {pragma}")
            database.executescript(SCHEMA)
            if not self._lock_file:
                self._lock_file = self._get_lock_path(self._owner_id).open("w")
                fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            self._close_orphaned_projects(database)
            cleanup_on_error.pop_all()
        self._database = database
        return database

    def _check_format(self, database: sqlite3.Connection) -> None:
        # One statement reads both values, because another process may be creating the schema.
        version, table_count = database.execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if version > FORMAT_VERSION:
            raise DuplexError(f"{self._path} has ledger format {version}; upgrade duplexrt to read it")
        if table_count and not version:
            raise DuplexError(f"{self._path} is some other database; set `brain.ledger` to a different file")

    def _close_database(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _rename_damaged_file(self, error: Exception) -> None:
        self._close_database()
        self._schedule_retry()
        if self._path.stat().st_ino != self._inode:  # another process has already replaced it
            return
        damaged_path = f"{self._path}.damaged-{generate_id()[:8]}"
        for suffix in "-wal", "-shm", "":
            with suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(damaged_path + suffix)
        log.warning("the task ledger %s is damaged (%s); it was moved to %s", self._path, error, damaged_path)

    def _close_orphaned_projects(self, database: sqlite3.Connection) -> None:
        record_loss = (
            "INSERT OR IGNORE INTO untold_losses SELECT 1 FROM tasks WHERE project = ?"
            " AND (status = 'running' OR id IN (SELECT task FROM deliveries WHERE status = 'pending'))"
        )
        projects = database.execute("SELECT id, owner FROM projects WHERE owner IS NOT NULL").fetchall()
        for project_id, owner_id in projects:
            if not self._is_owner_alive(owner_id):
                _execute_transaction(
                    database, [(record_loss, (project_id,)), *_build_close_statements(project_id)]
                )
                self._needs_checkpoint = True

    def _is_owner_alive(self, owner_id: str) -> bool:
        lock_path = self._get_lock_path(owner_id)
        with lock_path.open("w") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        lock_path.unlink(missing_ok=True)
        return False

    def _get_lock_path(self, owner_id: str) -> Path:
        return self._path.with_name(f"{self._path.name}-{owner_id}.lock")


def _build_close_statements(project_id: str) -> list[Statement]:
    return [
        ("DELETE FROM projects WHERE id = ? AND NOT remembered", (project_id,)),
        ("DELETE FROM tasks WHERE project = ? AND status != 'completed'", (project_id,)),
        ("UPDATE projects SET owner = NULL WHERE id = ?", (project_id,)),
    ]


def _execute_transaction(database: sqlite3.Connection, statements: Sequence[Statement]) -> None:
    with database:
        for query, parameters in statements:
            database.execute(query, parameters)
