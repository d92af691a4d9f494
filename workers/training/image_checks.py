"""What the controller asks of a batch's images before any rank gets them."""

from models.errors import UserError
from workers.batch import Batch
from workers.spec import Role


def check_images(batch: Batch, role: Role) -> None:
    """Refuse images that the role cannot read, and spans that do not hold their image's placeholders."""
    if not batch.prompt_images:
        return
    if not role.vision:
        raise UserError(
            f"{role.key}: the samples have images, which this model cannot read as the policy does. "
            "Choose one of the policy's family, with its image processor's files"
        )
    processor = role.vision.processor
    kinds = (
        ("prompt", batch.prompts(), batch.prompt_images),
        ("response", batch.split(batch.response_ids), batch.response_images),
    )
    for kind, sequences, spans in kinds:
        for index, (ids, own) in enumerate(zip(sequences, spans, strict=True)):
            for span in own:
                found = int((ids[span.start : span.stop] == processor.token_id).sum())
                if found != (count := processor.count(span.image)) or span.stop > len(ids):
                    raise UserError(
                        f"{kind} {index} of the batch has {found} of the {count} tokens of its image at "
                        f"{span.start}. Keep an image's tokens whole, or leave them out with its span"
                    )
