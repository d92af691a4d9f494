"""The `reward.*` keys."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, model_validator

from models.errors import UserError
from models.settings import Settings
from rlhf.config.data import Entry, Name, TextOrFile


def is_url(entry: str) -> bool:
    return entry.startswith(("http://", "https://"))


class JudgeSettings(Settings):
    url: str | None = Field(None, pattern="^https?://")
    """For `reward.fn=judge`, the base URL of an OpenAI-compatible endpoint, such as `http://localhost:8000/v1`.
    Its key is `JUDGE_API_KEY` in the environment. For OpenAI's own URL, `OPENAI_API_KEY` will also do."""
    model: Name | None = None
    """The endpoint's name for the judging model."""
    rubric: TextOrFile | None = None
    """What makes a response good or bad, or the name of a file that says so."""
    scale: tuple[float, float] = (0, 10)
    """`[worst, best]` of the judge's scores, which become rewards from 0 to 1."""
    request: dict[str, Any] = {}
    """Further fields of each request, such as `temperature` or `max_tokens`."""
    show_images: bool = True
    """Send the judge an episode's images. Turn it off for a judge that reads only text."""


class RewardSettings(Settings):
    fn: Name | Annotated[list[Entry], Field(min_length=1)] | None = None
    """`file.py:name`, `package.module:name`, a built-in's name or a URL; or a list of them."""
    kwargs: dict[str, Any] | list[dict[str, Any]] = {}
    """Keyword arguments for the functions that take them; or a list, with one mapping for each function."""
    sources: list[Name | list[Name] | None] | None = None
    """For each of `reward.fn`, the source or the list of sources whose rows it scores; null for all rows."""
    judge: JudgeSettings = JudgeSettings()
    headers: dict[str, str] | list[dict[str, str]] = {}
    """HTTP headers, such as `Authorization`, for the reward server, or for the judge if there is no server.
    For several hosts, a list with one mapping for each of `reward.fn`."""
    include_prompt: bool = False
    """Give verl functions the prompt and the response as `solution_str`, with special tokens, as early verl
    and its forks did. The built-in graders still read the response alone."""
    model: Name | None = None
    """A sequence-classification model: a folder or a hub id."""
    model_label: Name | None = None
    """For a model with several labels, the one whose probability is the reward; by default the last."""
    weights: list[float] | None = None
    """A weight for each function, and then one for the model; by default 1 each."""
    timeout_s: float = Field(60, gt=0, le=86_400)
    """The limit for one call of a function, or one request to a URL. Waiting for a turn does not count."""
    processes: int | None = Field(None, ge=1, le=1024)
    """Processes that run the functions; by default one for each core, up to 8."""
    python: Name | None = None
    """Another interpreter for your own functions, such as `other/bin/python`: any Python from 3.10 on."""
    resources: dict[str, NonNegativeFloat] = {}
    """What each process takes from the Ray cluster, such as `{CPU: 1}`. With any, Ray spreads the processes
    over its nodes. Without, they run on the controller's machine."""
    concurrency: int = Field(64, ge=1, le=4096)
    """The most calls of one function, or requests to one URL, under way at once."""
    retry_s: float = Field(120, ge=0, le=86_400)
    """How long a reward server, a judge or a tool server may answer nothing before samples are left out."""
    on_failure: Literal["lowest"] | float | None = "lowest"
    """The reward of a sample on which a reward function or an agent has failed twice: the `lowest` that its
    source got in the step, a number, or null to leave it out. An outage always leaves it out."""
    max_failed: float = Field(0.5, ge=0, le=1)
    """When a larger share of a step's samples fails, outages included, the run saves and stops."""
    clip: tuple[float, float] | None = None
    """`[low, high]` for the weighted sum."""
    length_penalty: float = Field(0, ge=0)
    """DAPO's soft penalty: what a response of `rollout.max_response_tokens` tokens loses."""
    length_buffer: float = Field(0.2, gt=0, le=1)
    """The last share of `rollout.max_response_tokens`, over which that penalty grows from 0."""
    truncated_score: float | None = None
    """A fixed reward for a response that was cut off at the limit."""
    normalise: bool = False
    """Give each step's rewards mean 0 and deviation 1 before advantages. Logged rewards stay as they are."""

    @property
    def entries(self) -> list[Entry]:
        return [self.fn] if isinstance(self.fn, str) else self.fn or []

    @property
    def functions(self) -> list[str]:
        """Each of `entries` as text."""
        return list(map(str, self.entries))

    @property
    def is_set(self) -> bool:
        return bool(self.fn or self.model)

    def headers_for(self, function: int) -> dict[str, str]:
        """The headers for this one of `functions`. A server's never go to the judge."""
        if isinstance(self.headers, list):
            return self.headers[function]
        servers = [at for at, entry in enumerate(self.functions) if is_url(entry)]
        return self.headers if function in servers or not servers else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fn:  # or else a script may still give them
            self.require_fitting_functions()
        if self.judge.scale[0] >= self.judge.scale[1]:
            raise ValueError("reward.judge.scale must be [worst, best], with worst below best")
        if self.clip is not None and self.clip[0] >= self.clip[1]:
            raise ValueError("reward.clip must be [low, high], with low below high")
        return self

    def require_fitting_functions(self) -> None:
        if "judge" in self.functions:
            for name in (name for name in ("url", "model", "rubric") if getattr(self.judge, name) is None):
                raise UserError(f"reward.judge.{name} is required by reward.fn=judge")
        parts = len(self.functions) + (self.model is not None) or 1
        if self.weights is not None and len(self.weights) != parts:
            raise UserError(
                f"reward.weights has {len(self.weights)} entries and needs {parts}: "
                "one for each of reward.fn, then one for reward.model"
            )
        for name, value in ("kwargs", self.kwargs), ("sources", self.sources), ("headers", self.headers):
            if isinstance(value, list) and len(value) != len(self.functions):
                raise UserError(
                    f"reward.{name} as a list needs {len(self.functions)} entries, like reward.fn"
                )
        if isinstance(self.headers, list):
            for at, entry in enumerate(self.functions):
                if self.headers[at] and entry != "judge" and not is_url(entry):
                    raise UserError(f"reward.headers: entry {at + 1} is for {entry}, which is no URL")
        elif self.headers and len({urlsplit(x).netloc for x in self.functions if is_url(x)}) > 1:
            raise UserError(
                "reward.headers would go to several hosts. Give a list with one mapping for each of reward.fn"
            )

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.model is None:
            idle["model_label"] = "there is no reward.model"
        elif self.fn is None:
            pool = ("timeout_s", "processes", "concurrency", "python", "resources")
            idle |= dict.fromkeys(("kwargs", "include_prompt", *pool), "there is no reward.fn")
        if self.functions == ["code"]:
            idle["timeout_s"] = "the grader code keeps sandbox.timeout_s"
        if "judge" not in self.functions:
            idle["judge"] = "reward.fn has no judge"
        if not any(entry == "judge" or is_url(entry) for entry in self.functions):
            idle["headers"] = "reward.fn has no URL"
        if not self.length_penalty:
            idle["length_buffer"] = "reward.length_penalty is 0"
        return idle
