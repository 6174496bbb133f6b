import resource
import sqlite3
from contextlib import closing

import pytest

from duplexrt import DuplexError
from duplexrt.brain.ledger import MAX_ROWS_PER_TASK, MAX_TASKS, Ledger


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger"


def is_text_stored(path):
    return any(b"Rumpel" in file_path.read_bytes() for file_path in path.parent.iterdir())


def count_rows(path, table):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def record_task(ledger, is_remembered, status="completed"):
    ledger.add_task("project", is_remembered, "task", "Rumpel's request")
    ledger.add_event("task", "progress", "Rumpel's progress")
    ledger.end_task("task", status, "Rumpel's result")


def test_row_counts_are_bounded_and_file_is_private(path):
    with closing(Ledger(path)) as ledger:
        for index in range(MAX_TASKS + 50):
            ledger.add_task(f"p{index}", True, str(index), "request")
            ledger.end_task(str(index), "completed", "result")
        for _ in range(100):
            ledger.add_event(str(index), "progress", "text")
    assert (count_rows(path, "projects"), count_rows(path, "worker_events")) == (MAX_TASKS, MAX_ROWS_PER_TASK)
    assert path.stat().st_mode & 0o077 == 0


def test_only_dead_owners_tasks_count_as_crash(path):
    first = Ledger(path)
    first.add_task("project", True, "task", "Rumpel")
    with closing(Ledger(path)) as second:
        assert not second.has_unreported_crash
    first.close()
    assert is_text_stored(path)
    with closing(Ledger(path)) as third:
        assert third.has_unreported_crash
        third.mark_crash_reported()
        assert not third.has_unreported_crash
    assert not is_text_stored(path)


@pytest.mark.parametrize(
    ("script", "message"),
    [("PRAGMA user_version = 99", "upgrade"), ("CREATE TABLE mine (x)", "other database")],
)
def test_foreign_database_is_rejected_and_unchanged(path, script, message):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    original_bytes = path.read_bytes()
    with pytest.raises(DuplexError, match=message):
        Ledger(path)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("is_remembered", [False, True])
def test_close_project_with_open_reader_does_not_block_and_leaves_no_text(path, is_remembered):
    with closing(Ledger(path)) as ledger, closing(sqlite3.connect(path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM tasks;")
        record_task(ledger, is_remembered, "failed")
        ledger.close_project("project")
        assert ledger._database.execute("PRAGMA busy_timeout").fetchone()[0] <= 50
        assert is_text_stored(path) == is_remembered
        reader.rollback()
        ledger.flush()
        assert not is_text_stored(path)


@pytest.mark.parametrize("is_locked_at_startup", [False, True])
def test_locked_ledger_applies_writes_once_unlocked(path, caplog, is_locked_at_startup):
    Ledger(path).close()
    with closing(sqlite3.connect(path)) as writer:
        if is_locked_at_startup:
            writer.execute("BEGIN EXCLUSIVE")
        with closing(Ledger(path)) as ledger:
            if not is_locked_at_startup:
                writer.execute("BEGIN EXCLUSIVE")
            record_task(ledger, True)
            ledger.close_project("project")
            assert not ledger.get_remembered_results()
            writer.rollback()
            ledger.flush()
            assert ledger.get_remembered_results() == [("Rumpel's request", "Rumpel's result")]
    assert caplog.text.count("will retry") == 1


@pytest.mark.parametrize("is_full_at_startup", [False, True])
def test_full_disk_applies_writes_once_space_returns(path, is_full_at_startup):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    ledger = None if is_full_at_startup else Ledger(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        ledger = ledger or Ledger(path)
        record_task(ledger, True)
        ledger.close_project("project")
        results_while_full = ledger.get_remembered_results()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    ledger.close()
    assert (results_while_full, count_rows(path, "tasks")) == ([], 1)


@pytest.mark.parametrize("intact_byte_count", [0, 100, 4096, 3 * 4096])
def test_damaged_ledger_is_renamed_and_replaced(path, caplog, intact_byte_count):
    Ledger(path).close()
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:intact_byte_count].ljust(len(original_bytes), b"\xab"))
    with closing(Ledger(path)) as ledger:
        record_task(ledger, True)
        ledger.close_project("project")
        assert len(ledger.get_remembered_results()) == 1
    (damaged_path,) = path.parent.glob("ledger.damaged-????????")
    assert damaged_path.read_bytes().endswith(b"\xab")
    assert str(damaged_path) in caplog.text
