"""Each assistant turn is trained in the context that it would have in use, under each habit of templates."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from models.errors import UserError
from rlhf.cli import main
from rlhf.config.supervised import SFTConfig
from rlhf.supervised.examples import batch_of
from rlhf.supervised.methods import SupervisedJob
from tests.tiny import write_jsonl


def template(reply="{{ m.content }}<end>", cue="", last=""):
    return (
        "{% for m in messages %}<{{ m.role }}>{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        + reply
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>"
        + cue
        + "{% else %}"
        + last
        + "{% endif %}"
    )


ANSWER = "{{ m.content.split('</think>')[-1].strip() }}"
PLAIN = template()
ENDS_IN_EOS = template("{{ m.content }}<end>{{ '\n' }}", last="<eos>")
LAST_TURN_DIFFERS = template("{{ m.content }}{{ '<return>' if loop.last else '<end>' }}")
NO_END = template("{{ m.content }}")
NO_TOKENS = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}{{ 'a:' * add_generation_prompt }}"
)
KEEPS_LAST_REASONING = template(
    f"{{% if loop.last %}}{{{{ m.content }}}}{{% else %}}{ANSWER}{{% endif %}}<end>"
)
CUTS_REASONING = template(f"{ANSWER}<end>")
OPENS_REASONING = template(f"{ANSWER}<end>", cue="<think>{{ '\n' }}")
READS_A_FIELD = template("{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}<end>")
SKIPS_REASONING = template(f"{ANSWER}<end>", cue="<think></think>")
CLOSES_REASONING = template("</think>{{ m.content }}<end>", cue="<think>")
ADDS_A_BLOCK = template("<think>{{ m.reasoning_content }}</think>{{ m.content }}<end>", cue="<think>")
ALWAYS_PROMPTS = template(last="<assistant>")


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


TWO_TURNS = chat("a", "b", "c", "d")
THOUGHT = chat("a", "<think>\nx\n</think>b", "c", "<think>\ny\n</think>d")
IN_A_FIELD = [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "x"}]
# Each template and conversation, its sequences with what is trained between ⟦ and ⟧, and the new stop tokens.
CASES = {
    "plain": (PLAIN, TWO_TURNS, ["<user>a<assistant>⟦b<end>⟧<user>c<assistant>⟦d<end>⟧"], "<end>"),
    "a turn of weight 0": (
        PLAIN,
        [each | {"weight": 0} if each["content"] == "d" else each for each in chat(*"abcdef")],
        ["<user>a<assistant>⟦b<end>⟧<user>c<assistant>d<end><user>e<assistant>⟦f<end>⟧"],
        "<end>",
    ),
    "ends in EOS": (
        ENDS_IN_EOS,
        TWO_TURNS,
        ["<user>a<assistant>⟦b<end>⟧\n<user>c<assistant>⟦d<end>\n<eos>⟧"],
        "<end>",
    ),
    "the last turn differs": (
        LAST_TURN_DIFFERS,
        TWO_TURNS,
        ["<user>a<assistant>⟦b<return>⟧", "<user>a<assistant>b<end><user>c<assistant>⟦d<return>⟧"],
        "<return>",
    ),
    "no end": (NO_END, TWO_TURNS, ["<user>a<assistant>⟦b<user>⟧c<assistant>⟦d<user>⟧"], "<user>"),
    "no tokens": (NO_TOKENS, TWO_TURNS, ["u: a\na:⟦ b<eos>⟧", "u: a\na: b\nu: c\na:⟦ d<eos>⟧"], None),
    "keeps the last reasoning": (
        KEEPS_LAST_REASONING,
        THOUGHT,
        [
            "<user>a<assistant>⟦<think>\nx\n</think>b<end>⟧",
            "<user>a<assistant>b<end><user>c<assistant>⟦<think>\ny\n</think>d<end>⟧",
        ],
        "<end>",
    ),
    "cuts reasoning": (
        CUTS_REASONING,
        THOUGHT[:2],
        ["<user>a<assistant>⟦<think>\nx\n</think>b<end>⟧"],
        "<end>",
    ),
    "opens reasoning": (
        OPENS_REASONING,
        THOUGHT,
        [
            "<user>a<assistant><think>\n⟦x\n</think>b<end>⟧",
            "<user>a<assistant>b<end><user>c<assistant><think>\n⟦y\n</think>d<end>⟧",
        ],
        "<end>",
    ),
    "opens reasoning that the reply lacks": (
        OPENS_REASONING,
        TWO_TURNS[:2],
        ["<user>a<assistant><think>\n⟦\n</think>\n\nb<end>⟧"],
        "<end>",
    ),
    "adds a block": (ADDS_A_BLOCK, THOUGHT[:2], ["<user>a<assistant><think>⟦x</think>b<end>⟧"], "<end>"),
    "always prompts": (
        ALWAYS_PROMPTS,
        TWO_TURNS,
        ["<user>a<assistant>⟦b<end>⟧<user>c<assistant>⟦d<end>⟧<assistant>"],
        "<end>",
    ),
    "reads another field": (READS_A_FIELD, IN_A_FIELD, ["<user>a<assistant>⟦(x)b<end>⟧"], "<end>"),
    "reads no field": (PLAIN, IN_A_FIELD, ["<user>a<assistant>⟦<think>\nx\n</think>\n\nb<end>⟧"], "<end>"),
    "skips reasoning": (
        SKIPS_REASONING,
        TWO_TURNS[:2],
        ["<user>a<assistant><think></think>⟦b<end>⟧"],
        "<end>",
    ),
    "closes reasoning": (
        CLOSES_REASONING,
        TWO_TURNS[:2],
        ["<user>a<assistant><think>⟦</think>b<end>⟧"],
        "<end>",
    ),
}


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """A model with a token for each byte, whose EOS is none of the templates' ends of turn."""
    folder = shutil.copytree(
        tiny(vocab_size=300, eos_token_id=256), tmp_path_factory.mktemp("base") / "model"
    )
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<user>", "<assistant>", "<end>", "<return>"])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    return folder


@pytest.fixture
def overrides(base, tmp_path):
    def written(text, *rows):
        (tmp_path / "chat.jinja").write_text(text)
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        own = f"data.chat_template_kwargs.chat_template={tmp_path}/chat.jinja"
        return [f"model.path={base}", f"data.train={file}", own]

    return written


@pytest.fixture
def job(base, tmp_path):
    """Without Hydra, which would take most of each test's time."""

    def of(text, *rows, **keys):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        data = {"train": str(file), "chat_template_kwargs": {"chat_template": text}, **keys}
        return SupervisedJob.of(SFTConfig(model={"path": str(base)}, data=data))

    return of


def sequences(method):
    batch, lines = batch_of(list(method.prompts)), []
    for group, ids, mask in zip(
        batch.group, *map(batch.split, (batch.response_ids, batch["mask"])), strict=True
    ):
        pieces = map(method.policy.tokenizer.decode, ids.tolist())
        marked = "".join(f"⟦{piece}⟧" if on else piece for piece, on in zip(pieces, mask, strict=True))
        lines.append(method.policy.tokenizer.decode(batch.prompts()[group]) + marked.replace("⟧⟦", ""))
    return lines


@pytest.mark.parametrize("name", CASES)
def test_what_is_trained_and_where_the_export_stops(job, tmp_path, name):
    text, messages, expected, end = CASES[name]
    method = job(text, {"messages": messages})
    assert sequences(method) == expected
    method.policy.describe(tmp_path / "out", "float32")
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert method.policy.tokenizer.convert_ids_to_tokens(stops) == (["<eos>", end] if end else "<eos>")


def test_rows_of_several_sequences_share_a_batch_and_truncation_keeps_those_that_fit(job):
    given = LAST_TURN_DIFFERS, {"messages": TWO_TURNS}, {"messages": chat("e", "f")}
    expected = [*CASES["the last turn differs"][2], "<user>e<assistant>⟦f<return>⟧"]
    assert sequences(job(*given)) == expected
    assert sequences(job(*given, max_tokens=6, overlong="truncate")) == expected[::2]


def test_tools_reach_the_template_and_calls_are_trained(job):
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}{{ m.content }}<end>"
    messages = [
        *chat("a"),
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
    ]
    row = {"messages": messages, "tools": json.dumps([{"name": "f"}])}
    text = "{% for tool in tools or [] %}{{ tool.name }};{% endfor %}" + template(calls)
    assert sequences(job(text, row)) == ["f;<user>a<assistant>⟦f()<end>⟧"]
    older = {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": "{}"}}
    assert trained(job, template(calls), messages=[*chat("a"), older]) == ["<user>a<assistant>⟦f()<end>⟧"]
    with pytest.raises(UserError, match=r"line 1: message 2: .*tool_calls"):
        job(PLAIN, row)


def test_a_template_that_leaves_the_reply_out_is_refused(job):
    with pytest.raises(UserError, match="message 2"):
        job(template("<end>"), {"messages": TWO_TURNS})


def test_reasoning_that_contradicts_the_generation_prompt_is_refused(job):
    with pytest.raises(UserError, match=r"line 1: message 2: .*enable_thinking"):
        job(SKIPS_REASONING, {"messages": THOUGHT})


PAIR = {"chosen": chat("a", "b"), "rejected": chat("a", "cd")}


@pytest.mark.parametrize(
    ("command", "row", "lines"),
    [
        ("sft", {"messages": TWO_TURNS}, [*CASES["plain"][2], "The exported model stops at: <eos>, <end>"]),
        ("dpo", PAIR, ["<user>a<assistant>⟦b<end>⟧", "<user>a<assistant>⟦cd<end>⟧"]),
        ("rm", PAIR, ["<user>a<assistant>b⟦<end>⟧", "<user>a<assistant>cd⟦<end>⟧"]),
    ],
)
def test_check_shows_the_trained_tokens_without_weights(
    overrides, base, tmp_path, capsys, command, row, lines
):
    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    given = [*overrides(PLAIN, row)[1:], f"model.path={bare}"]
    assert main(["check", command, *given]) == 0
    output = capsys.readouterr().out.splitlines()
    assert [line for line in output if line in lines] == lines
    assert f"data.train: read 1 row from {tmp_path}/rows.jsonl" in output
    assert main(["check", command, *given, "reward.fn=math"]) == 2


def test_check_shows_each_sequence_of_a_pair_and_truncation_keeps_those_that_fit(overrides, capsys):
    given = overrides(LAST_TURN_DIFFERS, {"chosen": TWO_TURNS, "rejected": chat("a", "e")})
    first, second = CASES["the last turn differs"][2]
    lines = ["chosen:", first, second, "rejected:", "<user>a<assistant>⟦e<return>⟧"]
    for cut in [], ["data.max_tokens=6", "data.overlong=truncate"]:
        assert main(["check", "dpo", *given, *cut]) == 0
        shown = [line for line in capsys.readouterr().out.splitlines() if line in lines]
        assert shown == [line for line in lines if not (cut and line == second)]


def trained(job, text, **row):
    return sequences(job(text, row))


@pytest.mark.parametrize("mark", ["loss", "train", "training", "step_loss_mask"])
def test_other_trainers_marks_leave_a_turn_out(job, mark):
    messages = [each | {mark: False} if each["content"] == "b" else each for each in TWO_TURNS]
    assert trained(job, PLAIN, messages=messages) == ["<user>a<assistant>b<end><user>c<assistant>⟦d<end>⟧"]


def test_a_column_switches_reasoning_off(job):
    text = template(cue="{% if enable_thinking is false %}!{% endif %}")
    assert trained(job, text, messages=chat("a", "b"), enable_thinking=False) == [
        "<user>a<assistant>!⟦b<end>⟧"
    ]


@pytest.mark.parametrize(("cue", "start"), [("", "⟦[R]"), ("[R]", "[R]⟦")])
def test_reasoning_under_a_templates_own_tags_is_trained(job, cue, start):
    text = template("{{ m.content.split('[/R]')[-1] }}<end>", cue=cue)
    assert trained(job, text, messages=chat("a", "[R]x[/R]b")) == [f"<user>a<assistant>{start}x[/R]b<end>⟧"]


CALL = {"function": {"name": "f", "arguments": {}}}
FIRST_CALL = (
    "{% for m in messages if m.role in ('user', 'assistant') or (m.role == 'tool' and m.tool_call_id) %}"
    "<{{ m.role }}>{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}<end>{% endfor %}"
    "{{ '<assistant>' * add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        ({"role": "tool_call", "content": "{}"}, "'tool_call'"),
        ({"role": "tool", "content": "12"}, "message 2"),
        ({"role": "assistant", "tool_calls": [CALL, CALL]}, "tool_calls"),
    ],
)
def test_a_turn_that_the_template_would_leave_out_is_refused(job, turn, named):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        trained(job, FIRST_CALL, messages=[TWO_TURNS[0], turn, TWO_TURNS[1]])


def test_sharegpts_bare_schemas_and_calls_without_ids_are_trained(job):
    text = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + FIRST_CALL
    said = {"human": [{"type": "text", "value": "a"}], "function_call": json.dumps(CALL["function"])}
    turns = [{"from": who, "value": what} for who, what in (said | {"observation": "12", "gpt": "b"}).items()]
    assert trained(job, text, conversations=turns, tools=json.dumps([{"name": "f"}])) == [
        "f;<user>a<end><assistant>⟦f<end>⟧<tool>12<end><assistant>⟦b<end>⟧"
    ]
