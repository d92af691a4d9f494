"""Which class holds a model's layers on a trainer rank."""

from transformers import PreTrainedConfig

from models.families import is_ported
from models.parallel.stage import Stage


def stage_class(config: PreTrainedConfig) -> type[Stage]:
    """The class of one pipeline stage: the port, or else automatic sharding. Only it is imported."""
    if is_ported(config):
        from models.llama.model import ParallelLlamaModel

        return ParallelLlamaModel
    from models.automatic.stage import AutomaticModel

    return AutomaticModel
