"""The files of a model that has a multi-token prediction head, as far as an engine reads them."""

from pathlib import Path

from transformers import PreTrainedConfig

from benchmarks.rehearsal.engine.scenes import write_zeros

type Shapes = dict[str, tuple[int, ...]]


def write_prediction_head(config: PreTrainedConfig, shapes: Shapes, folder: Path) -> None:
    """It is made of layers like the model's own, whose `shapes` these are."""
    width, depth = config.hidden_size, config.num_hidden_layers

    def layer(source: str, target: str, norms: str, projection: str | None = None) -> Shapes:
        own = {name.replace(source, target): x for name, x in shapes.items() if name.startswith(source)}
        own |= dict.fromkeys(norms.split(), (width,))
        return own | ({projection: (width, 2 * width)} if projection else {})

    if config.model_type.startswith("qwen"):
        norms = "mtp.norm.weight mtp.pre_fc_norm_hidden.weight mtp.pre_fc_norm_embedding.weight"
        head = layer(f"model.layers.{depth - 1}.", "mtp.layers.0.", norms, "mtp.fc.weight")
    elif config.model_type == "nemotron_h":  # one layer of attention, and one of experts
        first, second = "mtp.layers.0.", "mtp.layers.1."
        head = layer(
            "backbone.layers.2.", first, f"{first}enorm.weight {first}hnorm.weight", f"{first}eh_proj.weight"
        )
        head |= layer("backbone.layers.1.", second, f"{second}final_layernorm.weight")
    else:
        own = f"model.layers.{depth}."
        norms = f"{own}enorm.weight {own}hnorm.weight {own}shared_head.norm.weight"
        head = layer(f"model.layers.{depth - 1}.", own, norms, f"{own}eh_proj.weight")
    config.save_pretrained(folder)
    write_zeros(head, folder / "model.safetensors")
