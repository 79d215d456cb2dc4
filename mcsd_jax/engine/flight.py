"""One step's rounds, from their launch until the host has what they added."""

from mcsd_jax.engine.generation import Generation
from mcsd_jax.engine.new_tokens import NewTokens, Pending
from mcsd_jax.planning.steering import Phase
from mcsd_jax.system.timing import Stopwatch


class Flight:
    """Rounds that have been launched for some `rows`, which are by slot.

    Args:
        watch: a clock that was started at the launch.
        is_timed: whether nothing but these rounds, such as a prefill or a compilation, takes the time until they end.

    Attributes:
        seconds: once they are fetched, how long they took at the most. If `is_timed` still holds, it is their time.
    """

    def __init__(
        self,
        pending: Pending,
        rows: dict[int, Generation],
        phase: Phase,
        watch: Stopwatch,
        *,
        is_timed: bool,
    ) -> None:
        self.rows = rows
        self.phase = phase
        self.is_timed = is_timed
        self.seconds = 0.0
        self._pending = pending
        self._watch = watch
        self._follower: Flight | None = None
        self._new: NewTokens | None = None

    def precede(self, follower: "Flight") -> None:
        """Takes note that `follower` was launched behind these rounds, so that its time begins when they end."""
        self._follower = follower
        if self.has_finished():  # The device was ahead of the host, so nobody saw when it finished.
            follower.is_timed = False

    def has_finished(self) -> bool:
        return self._pending.has_finished()

    def fetch(self) -> NewTokens:
        """Waits for the rounds, and returns what they added."""
        if self._new is None:
            wants_top_logprobs = any(row.task.settings.top_logprobs for row in self.rows.values())
            self._new = self._pending.fetch(with_top_logprobs=wants_top_logprobs)
            self.seconds = self._watch.seconds()
            if self._follower is not None:
                self._follower._watch = Stopwatch()
        return self._new
