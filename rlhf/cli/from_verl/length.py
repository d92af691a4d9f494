"""How many steps verl would run. It leaves out each epoch's last, partial batch, and we carry it over."""

from itertools import islice

from pydantic import ValidationError

from models.errors import UserError
from models.files.source import load_tokenizer, locate
from models.settings import ModelSettings
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.data import DataSettings
from rlhf.config.loading import unflatten, within


def length(verl: Translation) -> None:
    epochs, cap = "trainer.total_epochs", "trainer.total_training_steps"
    batch, limit = verl.ours["batch.prompts"], verl[cap]
    if batch and (prompts := verl["rollout.total_rollout_steps"]):
        cap, limit = "rollout.total_rollout_steps", max(prompts // batch, 1)
    try:
        rows = _rows(verl)
    except (UserError, ValidationError) as error:
        verl.put(*(("run.steps", limit, cap) if limit else ("run.epochs", verl[epochs], epochs)))
        verl.notes.append(
            f"The rows were not counted ({str(error).splitlines()[0].rstrip('.')}), so the run may be longer "
            "than verl's, which leaves out each epoch's last, partial batch. For its exact number of steps, "
            "translate where the data is."
        )
        return
    if not 0 < batch <= rows:
        raise UserError(f"data.train_batch_size is {batch}, but data.train_files has {rows:,} usable rows")
    verl.epoch_steps = rows // batch
    steps = rows // batch * verl[epochs]
    verl.put("run.steps", min(steps, limit or steps), epochs, cap)
    verl.notes.append(f"For verl, {rows:,} rows are {rows // batch:,} steps an epoch; the rest is left out.")


def _rows(verl: Translation) -> int:
    from rlhf.data.images import rules_of
    from rlhf.data.prompts import load_prompts
    from rlhf.data.rows import read_rows
    from rlhf.roles.vision import open_vision

    keys = ("data", "model.path", "model.image_processor")
    ours = unflatten({key: value for key, value in verl.ours.items() if within(key, *keys)})
    data = DataSettings(**ours["data"])
    column = verl["data.messages_key"] if verl.command == "sft" else data.prompt_key
    rows = read_rows(data.train, "data.train_files", column, quiet=True)
    count = sum(1 for _ in islice(rows, data.max_train_rows))
    if verl.command == "sft" or data.overlong != "drop":
        return count
    model = ModelSettings.model_validate(ours.get("model"))
    folder = locate(model.path, "model.path", weights=False)
    vision = open_vision(folder, model)
    tokenizer, room = load_tokenizer(folder, "model.path"), verl["data.max_prompt_length"]
    return len(load_prompts(data, "train", tokenizer, room, quiet=True, images=rules_of(data, vision)))
