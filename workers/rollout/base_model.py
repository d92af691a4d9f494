"""The frozen model under an adapter, for an engine that is sent only the adapter."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from models.families import is_transposed
from models.families.stored import trainers_weights
from models.files import adapters
from models.files.weights import dtype_of, stored_tensor
from models.parallel.regions import Part, Regions, index_of, kind_of
from workers.spec import Role


class BaseModel:
    """Keeps this rank's part of it in host memory, once it is known which part that is."""

    def __init__(self, actor: Role, dtype: torch.dtype, device: torch.device) -> None:
        self._actor, self._dtype, self._device = actor, dtype, device
        self._parts: dict[str, Part] = {}

    def merged(
        self, frozen: Sequence[str], trained: Mapping[str, Tensor], regions: Regions | None
    ) -> Iterator[dict[str, Part]]:
        """A bucket for each of the `frozen` names, with its LoRA merged in."""
        if regions is not None and not self._parts:
            self._parts = dict(self._read(frozen, regions))
        for name, part in self._parts.items() or self._read(frozen, {}):
            values, (a, b) = part.values.to(self._device), adapters.lora_names(name)
            if a in trained:
                values = self._with_lora(values, part, trained[a], trained[b])
            yield {name: part._replace(values=values)}

    def _with_lora(self, values: Tensor, part: Part, a: Tensor, b: Tensor) -> Tensor:
        lora, transposed = self._actor.adapter, is_transposed(self._actor.config)
        assert isinstance(lora, adapters.Lora)
        rows, columns = part.index or (slice(None), slice(None))
        outputs, inputs = (columns, rows) if transposed else (rows, columns)
        return adapters.merge(values, a[:, inputs], b[outputs], lora.alpha / lora.rank, transposed)

    def _read(self, names: Sequence[str], regions: Regions) -> Iterator[tuple[str, Part]]:
        config, folder = self._actor.config, self._actor.local_folder()
        stored = trainers_weights(config, folder)
        for name in names:
            whole, index = stored_tensor(stored, name, folder)[()], index_of(regions, kind_of(name))
            values = whole[index].to(
                dtype_of(name, self._dtype), memory_format=torch.contiguous_format, copy=True
            )
            yield name, Part(tuple(whole.shape), index, values)
