"""The processes that share one job."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from unickpt.errors import UnickptError, WorkerLostError

Result = TypeVar("Result")
Handler = Callable[[Any], Any]  # answers another member's question


class Ask(Protocol):
    """Puts a question to another member, from any thread. An answer that is a buffer arrives `into` this one."""

    def __call__(self, rank: int, question: Any, into: memoryview | None = None) -> Any: ...


class Communicator:
    """One process alone. A subclass for many overrides the first four methods; all members make the same calls."""

    rank = 0
    size = 1

    def gather(self, value: Any) -> list[Any]:
        """Every member's value, by rank."""
        return [value]

    def collect(self, value: Any) -> list[Any]:
        """Every member's value on rank 0, and nothing on the others."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def answering(self, handler: Handler) -> AbstractContextManager[Ask]:
        """Meanwhile threads answer the others' questions, whatever this member is doing. All enter and leave it."""
        raise UnickptError("One process has nobody to ask.")

    def on_all_ranks(self, step: Callable[[], Result]) -> Result:
        """Run a step on every member. If it fails on any, all raise the same error, and none is left waiting."""
        if self.size == 1:
            return step()
        failure = None
        try:
            result = step()
        except WorkerLostError:
            raise
        except Exception as error:
            failure = error
        shared = failure
        if failure is not None and not isinstance(failure, UnickptError):
            shared = UnickptError(f"Rank {self.rank} failed: {type(failure).__name__}: {failure}")
        for reported in self.gather(shared):
            if reported is not None:
                raise reported from failure
        return result

    def on_rank0(self, step: Callable[[], Result]) -> Result:
        """Run a step on rank 0, and give every member its result or its error."""
        result: Result = self.broadcast(self.on_all_ranks(step if self.rank == 0 else lambda: None))
        return result
