"""Keeps a record in the cache of each job that has started and not finished.

A job's process holds a lock on its record, and the operating system releases that lock however the
process ends. The lock therefore shows whether the job is running, with no heartbeat or timeout.
"""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from latentcache.store import atomic


@dataclass(frozen=True, kw_only=True)
class Job:
    """An unfinished job, which is either still running or was interrupted."""

    path: Path
    """The job's record, a JSON file in `jobs/`."""
    name: str
    """The encoder's name, or empty for an import."""
    command: str
    """The shell command that finishes the job."""
    progress: str
    """The last line of progress that the job reported, if any."""

    def is_running(self) -> bool:
        """Return whether a process holds the job's lock.

        A lock that cannot be tested, such as another user's, counts as held.
        """
        lock = self.path.with_suffix(".lock")
        try:
            if lock.exists():
                atomic.lock(lock).acquire(timeout=0).lock.release()
        except OSError:  # The `Timeout` for a lock that is held is an `OSError` too.
            return True
        return False

    def forget(self) -> None:
        """Delete the job's record and its lock file."""
        self.path.unlink(missing_ok=True)
        self.path.with_suffix(".lock").unlink(missing_ok=True)


def unfinished(cache: Path) -> list[Job]:
    """Return the jobs that are running or were interrupted."""
    found = []
    files = (file for suffix in ("json", "lock") for file in cache.glob(f"jobs/*.{suffix}"))
    for path in sorted({file.with_suffix(".json") for file in files}):
        try:
            record = json.loads(path.read_bytes())
            words = [str(cache) if word is None else word for word in record["command"]]
            command = shlex.join(words) + (f"  # {record['remark']}" if record["remark"] else "")
            progress = record.get("progress", "")
            found.append(Job(path=path, name=record["name"], command=command, progress=progress))
        except (OSError, ValueError, KeyError, TypeError):
            # The record is damaged, gone or another user's, but the lock still protects the work.
            job = Job(
                path=path, name="", command=f"(see {path}, which cannot be read)", progress=""
            )
            found += [job] if job.is_running() else []
    return found


def forget_interrupted(cache: Path, name: str) -> None:
    """Delete the records of the interrupted jobs that have this name."""
    for job in unfinished(cache):
        if job.name == name and not job.is_running():
            job.forget()


@contextmanager
def running(
    cache: Path, name: str, command: list[str | None], remark: str = ""
) -> Iterator[Callable[[str], None]]:
    """Record a job while the `with` block runs. After an error, the record stays.

    Args:
        cache: The cache's folder.
        name: The job's name. Its record replaces those of interrupted jobs with the same name.
        command: The words of the command that finishes the job. None stands for the cache's path,
            so that the command stays right if the cache is moved.
        remark: A comment to show after the command.

    Yields:
        A function that saves a line of progress in the record.
    """
    path = cache / "jobs" / f"{os.urandom(8).hex()}.json"
    lock = atomic.lock(path.with_suffix(".lock"))
    record = {"name": name, "command": command, "remark": remark}

    def report_progress(progress: str) -> None:
        atomic.write(path, json.dumps(record | {"progress": progress}).encode())

    try:
        with no_new_jobs(cache):
            atomic.make_folder(path.parent)
            lock.acquire()
            atomic.write(path, json.dumps(record).encode())
            forget_interrupted(cache, name)
        yield report_progress
        path.unlink(missing_ok=True)
    finally:
        lock.release()
        path.with_suffix(".lock").unlink(missing_ok=True)


def no_new_jobs(cache: Path) -> AbstractContextManager[object]:
    """Return a lock that keeps jobs from starting.

    If you hold it and find no job running, it is safe to delete files.
    """
    return atomic.lock(cache / "latentcache.lock")
