"""Any transformers model for sequence classification, whole on each worker."""

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from models.errors import UserError
from workers.batch import Batch
from workers.spec import Role
from workers.training.offload import Offload


class Classifier:
    def __init__(self, role: Role, device: torch.device, dtype: torch.dtype, micro_tokens: int) -> None:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            role.local_folder(), config=role.config, dtype=dtype, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise UserError(
                f"{role.key}: {role.path} is no trained classifier; it lacks {sorted(missing)[0]}"
            )
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, copy=True)  # mapped files cannot be offloaded
        self._model = model.to(device).eval()
        self._micro_tokens = micro_tokens
        self.weights = Offload(model.parameters())

    @torch.no_grad()
    def forward(self, batch: Batch) -> Batch | None:
        """The batch with `logits` for each prompt followed by its response."""
        if not len(batch):
            return None
        prompts, responses = batch.prompts(), batch.split(batch.response_ids)
        sequences = [
            torch.cat([prompts[group], ids]) for group, ids in zip(batch.group, responses, strict=True)
        ]
        waiting = sorted(range(len(batch)), key=lambda row: -len(sequences[row]))
        logits = torch.empty(len(batch), self._model.config.num_labels)
        # Decoders find a sequence's end by the pad id, so without one they take a sequence at a time.
        budget = 0 if self._model.config.pad_token_id is None else self._micro_tokens
        while waiting:
            count = max(1, budget // len(sequences[waiting[0]]))
            rows, waiting = waiting[:count], waiting[count:]
            logits[rows] = self._logits([sequences[row] for row in rows])
        return batch.with_per_response(logits=logits)

    def _logits(self, sequences: list[Tensor]) -> Tensor:
        ids = pad_sequence(sequences, batch_first=True, padding_value=self._model.config.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True)
        ids, mask = (tensor.to(self._model.device, torch.long) for tensor in (ids, mask))
        return self._model(input_ids=ids, attention_mask=mask).logits.float().cpu()
