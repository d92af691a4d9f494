"""Rows become the right tokens and masks, and bad ones are refused by name."""

import hashlib
import json
import re
import subprocess
import sys
from array import array
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from models.errors import UserError
from rlhf.config.loading import load
from rlhf.config.supervised import DPOConfig, RMConfig, SFTConfig
from rlhf.data.prompts import Prompt
from rlhf.episode import Episode
from rlhf.rewards.model import RewardModel
from rlhf.rewards.scoring import groups_of
from rlhf.roles.policy import Policy
from rlhf.supervised.examples import batch_of, load_examples
from rlhf.supervised.methods import SupervisedJob
from tests.tiny import EOS, TEMPLATE, tiny_tokenizer, write_jsonl

SCHEMAS = {"sft": SFTConfig, "rm": RMConfig, "dpo": DPOConfig}
CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


@pytest.fixture
def build(tiny, tmp_path):
    def method(command, rows, *overrides, pad=EOS):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        given = [each.replace("ROWS", str(file)) for each in ("data.train=ROWS", *overrides)]
        return SupervisedJob.of(load(SCHEMAS[command], [f"model.path={tiny(pad_token_id=pad)}", *given]))

    return method


def shown(rows, tokenizer):
    """Each sequence's tokens, with a bar after the shared prompt and brackets around those in the loss."""
    batch = batch_of(list(rows))
    mask = batch.per_token.get("mask", torch.zeros(len(batch.response_ids)))
    lines = []
    for group, ids, learnt in zip(
        batch.group, batch.split(batch.response_ids), batch.split(mask), strict=True
    ):
        words = [
            f"[{word}]" if x else word
            for word, x in zip(tokenizer.convert_ids_to_tokens(ids), learnt, strict=True)
        ]
        lines.append(" ".join([*tokenizer.convert_ids_to_tokens(batch.prompts()[group]), "|", *words]))
    return lines


ASKED = "<user> w6 </s> <assistant> |"
ANSWER, PAIR = [f"{ASKED} [w7] [</s>]"], [f"{ASKED} [w7] [</s>]", f"{ASKED} [w8] [</s>]"]
WHOLE = {"chosen": chat("w6", "w7"), "rejected": chat("w6", "w8")}
TEXT = {"prompt": "w6", "completion": " w7"}
HUMAN, GPT = {"from": "human", "value": "w6"}, {"from": "gpt", "value": "w7"}
FORMS = [
    ("sft", TEXT | {"completion": " w7 </s>"}, [], ["w6 | [w7] [</s>]"]),
    ("sft", {"prompt": chat("w6"), "completion": "w7"}, [], ANSWER),
    ("sft", {"prompt": "w6", "completion": chat("", "w7")[1:]}, [], ANSWER),
    ("sft", {"prompt": "w6", "messages": chat("w6", "w7")}, [], ANSWER),
    ("sft", {"messages": json.dumps(chat("w6", "w7"))}, [], ANSWER),
    (
        "sft",
        {"q": "w6", "a": "w7"},
        ["data.prompt_key=q", "data.completion_key=a", "data.as_chat=true"],
        ANSWER,
    ),
    ("sft", {"messages": chat("w6", "w7")}, ["data.system_prompt=w9"], [f"<system> w9 </s> {ANSWER[0]}"]),
    (
        "sft",
        {"prompt": [{"role": "system", "content": "w9"}], "completion": chat("w6", "w7")},
        [],
        [f"<system> w9 </s> {ANSWER[0]}"],
    ),
    ("sft", TEXT, ["data.prompt_template='w9 {prompt}'"], ["w9 w6 | [w7] [</s>]"]),
    (
        "sft",
        {"prompt": chat("w6", "w7"), "completion": " w8"},
        [],
        ["<user> w6 </s> <assistant> w7 | [w8] [</s>]"],
    ),
    ("sft", {"prompt": json.dumps(chat("w6")), "completion": json.dumps(chat("w6", "w7"))}, [], ANSWER),
    ("sft", {"prompt": "", "completion": "", "messages": chat("w6", "w7")}, [], ANSWER),
    ("sft", {"conversations": [HUMAN, GPT]}, [], ANSWER),
    ("sft", {"conversations": [HUMAN, GPT], "system": "w9"}, [], [f"<system> w9 </s> {ANSWER[0]}"]),
    ("sft", {"messages": chat("w6", "w7"), "system": "w9"}, [], [f"<system> w9 </s> {ANSWER[0]}"]),
    (
        "dpo",
        {"prompt": "w6", "system": "w9", **{name: turns[1:] for name, turns in WHOLE.items()}},
        [],
        [f"<system> w9 </s> {each}" for each in PAIR],
    ),
    ("sft", {"text": "w6 w7 w8"}, [], ["w6 | [w7] [w8] [</s>]"]),
    ("sft", {"text": "<s> w6 </s>"}, [], ["<s> | [w6] [</s>]"]),
    (
        "dpo",
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "w8"}},
        ["data.prompt_key=conversations"],
        PAIR,
    ),
    ("dpo", WHOLE, [], PAIR),
    ("dpo", WHOLE | {"prompt": "w6"}, [], PAIR),
    ("dpo", WHOLE | {"prompt": chat("w6")}, [], PAIR),
    ("dpo", {"prompt": chat("w6"), **{name: turns[1:] for name, turns in WHOLE.items()}}, [], PAIR),
    (
        "dpo",
        {"a": "w6 w17", "b": "w6 w1"},
        ["data.chosen_key=a", "data.rejected_key=b"],
        ["w6 | [w17] [</s>]", "w6 | [<unk>] [</s>]"],
    ),
    ("rm", WHOLE, [], [f"{ASKED} w7", f"{ASKED} w8"]),
    ("rm", {"prompt": "w6", "chosen": " w7 w8", "rejected": " w7"}, [], ["w6 | w7 w8", "w6 | w7"]),
]


@pytest.mark.parametrize(("command", "row", "overrides", "sequences"), FORMS)
def test_each_form_of_row(build, command, row, overrides, sequences):
    method = build(command, [row], *overrides)
    assert shown(method.prompts, method.policy.tokenizer) == sequences


def test_masks_under_a_byte_level_tokenizer_and_chatml(tiny, tmp_path):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<s>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        ["the cat"], trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet)
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=CHATML
    )
    turns = chat("the cat", "the cat 🐈", "again", " a <|im_end|> b\n", "thanks")
    file = write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": turns}, {"prompt": "the ", "completion": "cat"}]
    )
    config = load(SFTConfig, [f"model.path={tiny(vocab_size=len(tokenizer))}", f"data.train={file}"])
    rows = load_examples(config.data, "train", replace(Policy.open(config.model), tokenizer=tokenizer), True)

    batch = batch_of([rows[0]])
    whole = torch.cat([batch.prompt_ids, batch.response_ids]).tolist()
    assert whole == tokenizer.apply_chat_template(turns)["input_ids"]
    assert (
        tokenizer.decode(batch.response_ids[batch["mask"]])
        == "the cat 🐈<|im_end|> a <|im_end|> b\n<|im_end|>"
    )
    assert shown([rows[1]], tokenizer) == ["<s> the | [Ġcat] [<|im_end|>]"]


@pytest.mark.parametrize("messages", [None, chat("w6 w7")])
def test_a_reward_model_learns_on_the_ids_that_it_is_given_in_rl(build, tiny, messages):
    replies, given = [" w8 w9", " w10"], []
    row = {"prompt": messages or "w6 w7", "chosen": replies[0], "rejected": replies[1]}
    ours = batch_of(list(build("rm", [row], pad=None).prompts))
    episodes = [Episode(Prompt([], "w6 w7", messages=messages), text=text) for text in replies]
    RewardModel(str(tiny("value")), None).grade(
        groups_of(episodes, [0, 0]), tiny_tokenizer(), lambda x: given.append(x) or torch.zeros(2, 1)
    )
    for name in "prompt_ids", "response_ids", "response_lengths":
        assert getattr(ours, name).tolist() == getattr(given[0], name).tolist()


@pytest.mark.parametrize("command", ["dpo", "rm"])
def test_a_pairs_tools_reach_the_template(build, command):
    with_tools = template("{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + TEMPLATE)
    method = build(command, [WHOLE | {"tools": [{"name": "w20"}]}], with_tools)
    sequences = shown(method.prompts, method.policy.tokenizer)
    assert [each.partition(" |")[0] for each in sequences] == ["w20 <user> w6 </s> <assistant>"] * 2


LONG = [TEXT, {"prompt": "w6", "completion": " w7 w8 w9"}, {"prompt": "w6 w7 w8", "completion": " w9"}]


def test_overlong_rows_are_dropped_and_counted_but_not_in_validation(build):
    method = build("sft", LONG, "data.max_tokens=3", "data.val=ROWS")
    assert (len(method.prompts), method.prompts.dropped, len(method.val_prompts)) == (1, 2, 3)


def test_truncation_keeps_the_start_and_drops_rows_left_with_nothing_to_learn(build):
    limit = "data.max_tokens=3", "data.overlong=truncate"
    method = build("sft", LONG, *limit)
    assert shown(method.prompts, method.policy.tokenizer) == ["w6 | [w7] [</s>]", "w6 | [w7] [w8]"]
    assert method.prompts.dropped == 1
    pairs = [{"chosen": "w6 w7 w8 w9", "rejected": text} for text in ("w6 w7 </s> w9", "w6 w7 w8 w10")]
    method = build("rm", pairs, *limit)
    assert shown(method.prompts, method.policy.tokenizer) == ["w6 | w7 w8", "w6 | w7"]
    assert method.prompts.dropped == 1


@pytest.mark.parametrize(
    ("command", "weights"), [("sft", "[3,1]"), ("rm", "{few:3,many:1}"), ("dpo", "{many:0.25,few:0.75}")]
)
def test_each_step_has_the_shares_of_data_weights(build, tmp_path, command, weights):
    rows = [
        {"prompt": f"w{at}", "completion": " w7", "chosen": " w7", "rejected": " w8"} for at in range(10, 17)
    ]
    few = write_jsonl(tmp_path / "few.jsonl", rows[:1])
    given = [each | {"data_source": "many"} for each in rows[1:]], f"data.train=[{few},ROWS]", "data.val=ROWS"
    plain, mixed = build(command, *given).prompts, build(command, *given, f"data.weights={weights}").prompts
    steps = [sorted(each.ids[0] for each in mixed.take(4 * step, 4, seed=0)) for step in range(6)]
    assert sorted(steps) == [[10, 10, 10, at] for at in range(11, 17)]
    assert mixed.fingerprint == plain.fingerprint


def template(text):
    return f'data.chat_template_kwargs.chat_template="{text}"'


FORGETFUL = template(
    TEMPLATE.replace("m['content']", "m['content'] if loop.last or m['role'] == 'user' else ''")
)
REFUSED = [
    ("sft", [TEXT, TEXT | {"completion": " "}], [], "rows.jsonl, line 2: the column 'completion' is empty"),
    (
        "sft",
        [{"prompt": "w6", "text": "w6 w7"}],
        [],
        "line 1: there is no column 'completion' (data.completion_key)",
    ),
    ("sft", [{"completion": "w6"}], [], "line 1: there is no column 'prompt' (data.prompt_key)"),
    ("sft", [{"messages": chat("w6")}], [], "line 1: the column 'messages' has no message with the role"),
    ("sft", [TEXT | {"completion": 7}], [], "line 1: the column 'completion' must hold text or a list"),
    ("sft", [{"prompt": "w", "completion": "6"}], [], "line 1: the prompt has no token of its own"),
    ("sft", [TEXT], [template(TEMPLATE)], "data.chat_template_kwargs has no effect"),
    ("sft", [TEXT], ["data.chat_template_kwargs.think=true"], "think: the chat template has no such"),
    ("sft", LONG, ["data.max_tokens=3", "data.overlong=error"], "line 2: the row has 5 tokens"),
    ("sft", LONG, ["data.max_tokens=3", "data.overlong=truncate", "data.val=ROWS"], "line 3: the row has 5"),
    ("sft", LONG, ["data.max_tokens=2"], "data.train: all 3 rows are too long"),
    ("sft", LONG, ["data.max_tokens=257"], "the model's context is 256"),
    ("sft", [TEXT], ["data.max_prompt_tokens=9"], "is not a key. Did you mean data.max_tokens?"),
    ("sft", [TEXT], ["data.weights=[1,2]"], "data.weights needs 1 entries"),
    ("sft", [TEXT], ["run.logged_samples=1"], "run.logged_samples would have no effect"),
    ("sft", [TEXT], ["run.keep_best=true"], "there is no data.val"),
    ("rm", [WHOLE], ["dpo.beta=1"], "dpo.beta is not a key"),
    ("rm", [WHOLE], ["data.chat_template_kwargs.think=true"], "as reward.model the model gets no such"),
    ("rm", [WHOLE], ["data.chosen_key=rejected"], "name the same column"),
    ("rm", [WHOLE], ["data.prompt_key=question"], "there is no column 'question'"),
    ("rm", [WHOLE | {"rejected": "w8"}], [], "line 1: one response is text and the other messages"),
    ("dpo", [WHOLE | {"rejected": chat("w9", "w8")}], [], "line 1: the two conversations differ before"),
    ("dpo", [{"question": "w6", "chosen": "yes", "rejected": "no"}], [], "there is no column 'prompt'"),
]


@pytest.mark.parametrize(("command", "rows", "overrides", "message"), REFUSED)
def test_a_mistake_is_named(build, command, rows, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build(command, rows, *overrides)


def test_a_reward_model_needs_no_mask_and_is_exported_with_its_template(build, tmp_path):
    row = {"chosen": chat("w6", "w7", "w8", "w9"), "rejected": chat("w6", "w10", "w8", "w11")}
    build("rm", [row], FORGETFUL).policy.describe(tmp_path, "float32")
    assert "loop.last" in (tmp_path / "chat_template.jinja").read_text()


def test_the_fingerprints_are_those_that_checkpoints_hold(build):
    def digest(*answer):
        shared = array("i", [4, 6, EOS, 5]).tobytes()
        return hashlib.sha256(shared + json.dumps([answer, None]).encode()).hexdigest()

    turns, both = chat("w6", "w7", "w8", "w9"), [True, True]
    ids, masks = [[7, EOS], [EOS, 4, 8, EOS, 5, 9, EOS]], [both, [False] * 5 + both]
    assert build("sft", [{"messages": turns}], FORGETFUL).prompts.fingerprint == digest(ids, masks)
    assert build("dpo", [WHOLE]).prompts.fingerprint == digest([[7, EOS], [8, EOS]], [both, both])
    assert build("rm", [WHOLE]).prompts.fingerprint == digest([[7], [8]], [])
    branched = build("dpo", [WHOLE | {"chosen": turns}], FORGETFUL).prompts
    assert branched.fingerprint == digest([*ids, [8, EOS]], [*masks, both], 2)


def test_the_settings_load_nothing_heavy():
    code = "import sys, rlhf.config.supervised; print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
