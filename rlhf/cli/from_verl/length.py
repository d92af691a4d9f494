"""How many steps verl would run. It leaves out each epoch's last, partial batch, and we carry it over."""

from collections.abc import Iterable
from itertools import islice

from pydantic import ValidationError

from models.errors import UserError
from models.files.source import load_tokenizer, locate
from models.settings import ModelSettings
from rlhf.cli.from_verl.translation import Translation
from rlhf.config.data import DataSettings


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

    if verl.command == "sft":
        files = DataSettings(train=verl.ours["data.train"]).train
        return _counted(read_rows(files, "data.train_files", verl["data.messages_key"], quiet=True), verl)
    keys = {key.removeprefix("data."): value for key, value in verl.ours.items() if key.startswith("data.")}
    template = "chat_template_kwargs."
    variables = {key.removeprefix(template): keys.pop(key) for key in list(keys) if key.startswith(template)}
    data = DataSettings(**keys, chat_template_kwargs=variables)
    rows = _counted(read_rows(data.train, "data.train_files", data.prompt_key, quiet=True), verl)
    if data.overlong != "drop":
        return rows
    folder = locate(path := str(verl.ours.get("model.path")), "model.path", weights=False)
    prefix = "model.image_processor."
    sizes = {key.removeprefix(prefix): value for key, value in verl.ours.items() if key.startswith(prefix)}
    vision = open_vision(folder, ModelSettings(path=path, image_processor=sizes))
    tokenizer, room = load_tokenizer(folder, "model.path"), verl["data.max_prompt_length"]
    return len(load_prompts(data, "train", tokenizer, room, quiet=True, images=rules_of(data, vision)))


def _counted(rows: Iterable[object], verl: Translation) -> int:
    return sum(1 for _ in islice(rows, verl.ours.get("data.max_train_rows")))
