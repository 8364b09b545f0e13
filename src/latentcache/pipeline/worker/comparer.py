"""Compares the rows that tasks give with stored rows, in place of writing them."""

from collections.abc import Mapping

from latentcache._util.types import Array
from latentcache.encoders.compare import RowError
from latentcache.pipeline.plan import Task
from latentcache.scan.scanner import Problem


class RowComparer:
    """A `Destination` that measures how far each task's rows are from the expected ones."""

    def __init__(self) -> None:
        self.errors: dict[Task, dict[str, RowError]] = {}
        """For each task, the error so far in each of its tensors."""
        self.failures: dict[Task, Problem] = {}
        """The tasks whose input could not be read. They are no longer in `errors`."""

    def expect(self, task: Task, tensors: Mapping[str, Array]) -> None:
        """Add a task, with the rows that it should give."""
        self.errors[task] = {name: RowError(rows) for name, rows in tensors.items()}

    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None:
        for name, error in self.errors.get(task, {}).items():
            error.add(tensors[name])

    def fail(self, task: Task, problem: Problem) -> None:
        del self.errors[task]
        self.failures[task] = problem
