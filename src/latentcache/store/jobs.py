"""Records of builds that have started and not finished.

A job's process holds a lock on its record, which the system releases however the process
ends. So a running job can be told from a dead one, with no heartbeat and no timeout.
"""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache.store import atomic

if TYPE_CHECKING:
    from filelock import BaseFileLock


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path
    name: str
    """The encoder's name, or empty for an import."""
    command: str
    """What to run to finish the job."""
    progress: str

    def is_running(self) -> bool:
        from filelock import Timeout

        lock = self.path.with_suffix(".lock")
        try:
            if lock.exists():
                atomic.lock(lock).acquire(timeout=0).lock.release()
        except Timeout:
            return True
        except OSError:
            pass  # A cache that we may only read.
        return False

    def forget(self) -> None:
        self.path.unlink(missing_ok=True)
        self.path.with_suffix(".lock").unlink(missing_ok=True)


def unfinished(cache: Path) -> list[Job]:
    found = []
    for path in sorted((cache / "jobs").glob("*.json")):
        try:
            record = json.loads(path.read_bytes())
            words = [str(cache) if word is None else word for word in record["command"]]
            command = shlex.join(words) + (f"  # {record['remark']}" if record["remark"] else "")
            found.append(
                Job(
                    path=path,
                    name=record["name"],
                    command=command,
                    progress=record.get("progress", ""),
                )
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            continue  # It finished just now, or is not ours.
    return found


def forget_dead(cache: Path, name: str) -> None:
    for job in unfinished(cache):
        if job.name == name and not job.is_running():
            job.forget()


@contextmanager
def running(
    cache: Path, name: str, command: list[str | None], remark: str = ""
) -> Iterator[Callable[[str], None]]:
    """Record a job until it ends without an error. None in `command` stands for the cache.

    Yields a function that puts a line of progress on that record.
    """
    path = cache / "jobs" / f"{os.urandom(8).hex()}.json"
    lock = atomic.lock(path.with_suffix(".lock"))
    record = {"name": name, "command": command, "remark": remark}

    def tell(progress: str) -> None:
        atomic.write(path, json.dumps(record | {"progress": progress}).encode())

    try:
        with no_new_jobs(cache):
            atomic.make_folder(path.parent)
            lock.acquire()
            atomic.write(path, json.dumps(record).encode())
            forget_dead(cache, name)
        yield tell
        path.unlink()
    finally:
        lock.release()
        path.with_suffix(".lock").unlink(missing_ok=True)


def no_new_jobs(cache: Path) -> "BaseFileLock":
    """While this lock is held no job starts, so whoever finds none running may delete."""
    return atomic.lock(cache / "latentcache.lock")
