"""Any transformers model for sequence classification, under automatic tensor parallelism."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from models.automatic.model import load_sharded
from models.errors import UserError, naming
from models.families import is_ported, is_quantised
from models.files.classifiers import classifier_class
from models.files.language_model import language_config
from workers.batch import Batch
from workers.offload import Offload
from workers.spec import Role


class Classifier:
    def __init__(self, role: Role, device: torch.device, dtype: torch.dtype, micro_tokens: int) -> None:
        self._model = _load(role, device, dtype)
        self._micro_tokens, self._pad = micro_tokens, self._model.config.get_text_config().pad_token_id
        self.weights = Offload(self._model.parameters(), frozen=True)

    @torch.no_grad()
    def forward(self, batch: Batch) -> Batch | None:
        """The batch with `logits` for each prompt followed by its response, on the first rank of a group."""
        if not len(batch):
            return None
        prompts, responses = batch.prompts(), batch.split(batch.response_ids)
        sequences = [
            torch.cat([prompts[group], ids]) for group, ids in zip(batch.group, responses, strict=True)
        ]
        waiting = sorted(range(len(batch)), key=lambda row: -len(sequences[row]))
        logits = torch.empty(len(batch), self._model.config.num_labels)
        # Decoders find a sequence's end by the pad id, so without one they take a sequence at a time.
        budget = 0 if self._pad is None else self._micro_tokens
        while waiting:
            count = max(1, budget // len(sequences[waiting[0]]))
            rows, waiting = waiting[:count], waiting[count:]
            logits[rows] = self._logits([sequences[row] for row in rows])
        return (
            None
            if _divided() and parallel_state.get_tensor_model_parallel_rank()
            else batch.with_per_response(logits=logits)
        )

    def _logits(self, sequences: list[Tensor]) -> Tensor:
        ids = pad_sequence(sequences, batch_first=True, padding_value=self._pad or 0)
        mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True)
        ids, mask = (tensor.to(self._model.device, torch.long) for tensor in (ids, mask))
        return self._model(input_ids=ids, attention_mask=mask).logits.float().cpu()


def _divided() -> bool:
    """`rlhf score` has no process groups."""
    return torch.distributed.is_initialized() and parallel_state.get_tensor_model_parallel_world_size() > 1


def _load(role: Role, device: torch.device, dtype: torch.dtype) -> Any:
    """Whole, by transformers itself, unless there is something to divide or to dequantise."""
    kind, config = AutoModelForSequenceClassification, role.config
    if is_quantised(config) or _divided():
        with naming(role.key):
            return load_sharded(kind, config, role.local_folder(), dtype)[0]
    whole = classifier_class(config) if is_ported(language_config(config)) else kind
    # torch's grouped product gains nothing on a CPU, and refuses rows that are not of whole 16 bytes.
    experts = {"experts_implementation": "eager"} if device.type == "cpu" else {}
    model, report = whole.from_pretrained(
        role.local_folder(), config=config, dtype=dtype, output_loading_info=True, **experts
    )
    if missing := report["missing_keys"]:
        raise UserError(f"{role.key}: {role.path} is no trained classifier; it lacks {sorted(missing)[0]}")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(device, copy=True)  # mapped files cannot be offloaded
    return model.to(device).eval()
