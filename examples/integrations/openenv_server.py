"""An OpenEnv server on this machine, with `openenv` in a virtual environment of its own, here openenv/.

openenv/bin/python examples/integrations/openenv_server.py 8000 &
rlhf train model.path=MODEL agent.env=http://127.0.0.1:8000 agent.max_turns=4 run.steps=100
"""

import random
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class GuessTheNumber(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, **columns):
        self._number = random.Random(seed).randint(1, 9)
        return Hint(text="I am thinking of a number from 1 to 9. Guess it, and write only the number.")

    def step(self, action, **options):
        if action.number == self._number:
            return Hint(text="Right.", reward=1, done=True)
        return Hint(text="Higher." if action.number < self._number else "Lower.", reward=-0.1)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(GuessTheNumber, Guess, Hint, max_concurrent_envs=8)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
