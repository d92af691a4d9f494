"""The `teacher.*` keys."""

from models.settings import Settings
from rlhf.config.data import Name, PromptTemplate
from workers.settings import LayoutSettings


class TeacherSettings(Settings):
    path: str | None = None
    """The teacher of on-policy distillation: a language model with the policy's tokenizer."""
    sources: dict[str, Name] = {}
    """Further teachers: for a `data_source`, the model that takes the place of `teacher.path` on its rows."""
    prompt_template: PromptTemplate | None = None
    """A privileged prompt that only the teachers read, or its file: `{prompt}` stands for the policy's prompt
    or last user message, `{answer}` for the reference answer, and `{name}` for a column. On rows that have no
    other teacher, the policy itself teaches."""
    parallel: LayoutSettings = LayoutSettings()

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.sources or self.prompt_template)

    @property
    def models(self) -> dict[str, tuple[str, str]]:
        """By its path, each distinct model's role and the key that names it first."""
        models = {self.path: ("teacher", "teacher.path")} if self.path else {}
        for source, path in self.sources.items():
            models.setdefault(path, (f"teacher_{len(models) + 1}", f"teacher.sources.{source}"))
        return models

    def role_for(self, source: str | None) -> str | None:
        """The role that teaches a row of this `data_source`."""
        if path := self.sources.get(source or "", self.path):
            return self.models[path][0]
        return "actor" if self.prompt_template else None

    def idle_keys(self) -> dict[str, str]:
        return {} if self.models else {"parallel": "there is no teacher.path"}
