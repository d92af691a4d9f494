import os
import threading

import numpy as np
from pydantic import BaseModel

from rlhf import Outage


class Counter:
    """As TRL's, where `step` is a tool like any other."""

    def reset(self, start, **columns):
        self.count = start
        return f" from {start}"

    def step(self, by: int):
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    async def get_reward(self):
        return self.count / 10


class Action(BaseModel):
    number: int
    metadata: dict = {}


class Observation(BaseModel):
    hint: str
    reward: float | None = None
    done: bool = False


class Guess:
    """As OpenEnv's."""

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation(hint="Guess.")

    def step(self, action: Action):
        if action.number == 7:
            return Observation(hint="right", reward=1, done=True)
        return Observation(hint="higher", reward=-0.1)


class Broken(Guess):
    def step(self, action: Action):
        raise KeyError("no such move")


class Remote(Guess):
    """Its server drops the first connection."""

    made = 0

    def __init__(self):
        self.number = Remote.made = Remote.made + 1

    def step(self, action: Action):
        if self.number == 1:
            raise ConnectionResetError
        return super().step(action)


class Full(Counter):
    """Its server is full at first, and then fails twice. Its result holds a credential."""

    faults = [RuntimeError("full"), ConnectionResetError(), ExceptionGroup("", [Outage("down")])]

    def reset(self, **columns):
        if len(self.faults) == 3:
            raise self.faults.pop(0)
        self.count = 0

    def step(self, by: int):
        """Counts on.

        Args:
            by: How far.
        """
        if self.faults:
            raise self.faults.pop(0)
        return os.environ["SEARCH_API_KEY"]


class Late:
    """Its call changes the state after it has timed out."""

    worked = 0

    def reset(self, **columns):
        """It leaves `worked` as it is."""
        self._may_end, self._has_ended = threading.Event(), threading.Event()

    def work(self, amount: int):
        """Works. Any amount takes until the episode is over.

        Args:
            amount: How much.
        """
        if amount:
            self._may_end.wait()
        self.worked += amount
        self._has_ended.set()

    def get_reward(self):
        self._may_end.set()
        self._has_ended.wait()
        return self.worked


class Grid:
    """As Gymnasium's."""

    def reset(self, **kwargs):
        return np.array([0, "seed" in kwargs]), {}

    def step(self, action):
        return (np.int64(3), True), 2.0, True, False, {}


class Mistaken(Counter):
    def step(self, by: int):
        """Counts on.

        Args:
            by: How far.
        """
        return "far", 1.0, True, {}


BY_NAME = {"counter": Counter, "guess": Guess, "broken": Broken, "grid": Grid, "mistaken": Mistaken}
BY_NAME |= {"remote": Remote, "late": Late, "full": Full}
