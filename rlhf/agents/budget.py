"""The turns and tokens that an episode's limits leave to its model calls."""

from concurrent.futures import Future
from math import inf

from rlhf.agents.episodes import Setup
from rlhf.agents.tree import Branches
from rlhf.episode import Turn


class Budget:
    """A call costs the tokens that it adds to the episode's tree. The first call's context is free.

    Contexts are compared by their `identities`, so that another image of the same size costs its tokens.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self.branches = setup, Branches()
        self._used: int | None = None
        self._seeds: set[int] = set()  # of the calls begun. One that is given up and made again counts once
        self.under_way: dict[Turn, Future[None]] = {}  # each call, with its end
        self._reserved: dict[Turn, int] = {}  # the most tokens that each of those may cost

    def spent(self, turn: Turn) -> int:
        """How much of `rollout.max_response_tokens` is gone once its context is in the tree."""
        if self._used is None:
            if not 0 < len(turn.context) <= self._setup.max_prompt_tokens:
                raise ValueError(
                    f"the first model call must have 1 to {self._setup.max_prompt_tokens} tokens. Shorten "
                    "it, or raise data.max_prompt_tokens"
                )
            self._used = -len(turn.context)
        return self._used + self._unshared(turn)

    def room(self, turn: Turn) -> int:
        """The most tokens that its reply may have. 0 says that the episode is at a limit."""
        settings, left = self._setup.settings, self._setup.max_response_tokens - self.spent(turn)
        if left <= 0 or len(self._seeds - {turn.seed}) >= settings.max_turns:
            return 0
        return min(left, settings.max_turn_tokens or left)

    def call_to_wait_for(self, turn: Turn, max_tokens: int | None) -> Future[None] | None:
        """The end of the oldest call under way, if those might use tokens that this one needs."""
        if not self.under_way:
            return None
        wanted = min(max_tokens or inf, self._setup.settings.max_turn_tokens or inf)
        free = self._setup.max_response_tokens - self.spent(turn) - sum(self._reserved.values())
        return next(iter(self.under_way.values())) if free < wanted else None

    def begin(self, turn: Turn) -> None:
        self._seeds.add(turn.seed)
        self._reserved[turn] = self._unshared(turn) + turn.max_tokens
        self.under_way[turn] = Future()
        self.under_way[turn].set_running_or_notify_cancel()  # so that no waiting call cancels it

    def end(self, turn: Turn) -> None:
        """Charge what the turn has cost, which is nothing if it was given up."""
        if len(turn.sampled):
            self._used = self.spent(turn) + len(turn.sampled)
            self.branches.add(turn)
        del self._reserved[turn]
        self.under_way.pop(turn).set_result(None)

    def _unshared(self, turn: Turn) -> int:
        return len(turn.context) - self.branches.shared_start(turn.context_identities)[0]
