"""A reward model's class in transformers, also for a family of which transformers has no classifier.

Such a class is the family's decoder under transformers' generic score head, and an export brings its source.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MODULE, _AUTO = "modeling_reward", "AutoModelForSequenceClassification"
_SOURCE = '''\
"""The family's decoder under transformers' generic head for sequence classification."""

from transformers.modeling_layers import GenericForSequenceClassification
from {base.__module__} import {base.__name__}
from {config.__module__} import {config.__name__}


class {name}(GenericForSequenceClassification, {base.__name__}):
    config_class = {config.__name__}
'''


def has_classifier(config: "PreTrainedConfig") -> bool:
    """Whether transformers itself has a sequence classifier of this family."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    return type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def classifier_class(config: "PreTrainedConfig") -> Any:
    """transformers' sequence classifier of this family, or else one like those that it has for others."""
    import transformers
    from transformers.modeling_layers import GenericForSequenceClassification

    if has_classifier(config):
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    task = "IMAGE_TEXT_TO_TEXT" if hasattr(config, "text_config") else "CAUSAL_LM"
    language_model = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")[type(config)]
    name, base = language_model.__name__.rpartition("For")[0], language_model.__base__
    # By the module, transformers finds the family's kernels and the names of its stored weights.
    members = {"config_class": type(config), "__module__": base.__module__}
    return type(f"{name}ForSequenceClassification", (GenericForSequenceClassification, base), members)


def stands_alone(config: "PreTrainedConfig") -> bool:
    """Whether transformers has this language model by itself, and not only within a multimodal one."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def is_classifier(architectures: Sequence[str] | None) -> bool:
    return any(kind.endswith("Classification") for kind in architectures or ())


def make_reward_model(config: "PreTrainedConfig") -> None:
    """Change a language model's config into that of a classifier with one output."""
    if not (stands_alone(config) or hasattr(config, "text_config")):  # the config around it names the class
        config.update({"architectures": ["ForSequenceClassification"], "num_labels": 1})
        return
    name = classifier_class(config).__name__
    config.update({"architectures": [name], "num_labels": 1})
    if not has_classifier(config):
        config.update({"auto_map": {_AUTO: f"{_MODULE}.{name}"}})


def write_classifier_source(folder: Path, config: "PreTrainedConfig") -> None:
    """Add the file that `make_reward_model` has named in the config, if it has named one."""
    if (getattr(config, "auto_map", None) or {}).get(_AUTO, "").startswith(f"{_MODULE}."):
        kind = classifier_class(config)
        source = _SOURCE.format(name=kind.__name__, base=kind.__bases__[1], config=type(config))
        (folder / f"{_MODULE}.py").write_text(source)
