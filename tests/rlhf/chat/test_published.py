"""The renderer under the families' own chat templates, which TRL and Mistral's library carry."""

import re
from copy import deepcopy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from models.errors import UserError
from models.vision.families import VISION_FAMILIES
from models.vision.processor import ImageProcessor
from rlhf.chat.images import ImageRules, data_url
from rlhf.chat.renderer import Renderer
from rlhf.config.data import DataSettings
from rlhf.config.supervised import PairDataSettings, SFTDataSettings
from rlhf.data.prompts import load_prompts
from rlhf.roles.policy import Policy
from rlhf.supervised.examples import load_examples, sequences_of
from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import ask, scripted_chat
from tests.tiny import write_jsonl
from tests.tiny_vision import tiny_image

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
CONTROL_TOKEN = re.compile(
    r'<\|"\|>|<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+?\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
# Neither library has Kimi's. This one has its tokens, and its habit of naming a call by the id alone.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_system|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>"
    "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>"
    "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_system|>assistant<|im_middle|>{% endif %}"
)


class Family(NamedTuple):
    stops: str  # the first ends a call
    call: str = ""  # of `find(who="Ada")` as the model may write it, with other spacing than the template's
    reasons: bool = False


HERMES = '<tool_call>\n{"name":"find","arguments":{"who":"Ada"}}\n</tool_call>'
XML = "<tool_call>\n<function=find>\n<parameter=who>Ada</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>find<arg_key>who</arg_key><arg_value>Ada</arg_value></tool_call>"
GEMMA = '<|tool_call>call:find{who: <|"|>Ada<|"|>}<tool_call|>'
FAMILIES = {
    "llama3": Family("<|eot_id|>"),
    "llama3_1": Family("<|eot_id|>", '{"name":"find","parameters":{"who":"Ada"}}'),
    "qwen2_5": Family("<|im_end|>", HERMES),
    "qwen3": Family("<|im_end|>", f"<think>\nHm\n</think>\n\n{HERMES}", reasons=True),
    "qwen3_coder": Family("<|im_end|>", XML),
    "qwen3_5_think": Family("<|im_end|>", f"Hm\n</think>\n\n{XML}", reasons=True),
    "glm4moe": Family("<|observation|> <|user|>", f"\n<think>Hm</think>\n{GLM}", reasons=True),
    "glm4_7": Family("<|observation|> <|user|>", f"Hm</think>{GLM}", reasons=True),
    "glm5_2": Family("<|observation|> <|user|>", f"Hm</think>{GLM}", reasons=True),
    "nemotron_3_nano": Family("<|im_end|>", f"Hm\n</think>\n{XML}", reasons=True),
    "gptoss": Family(
        "<|call|> <|return|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.find json<|message|>{"who":"Ada"}',
        reasons=True,
    ),
    "gemma3": Family("<end_of_turn>"),
    "gemma4": Family("<|tool_response> <turn|>", GEMMA),
    "gemma4_v5": Family("<|tool_response> <turn|>", GEMMA),
    "gemma4_v10": Family("<|tool_response> <turn|>", GEMMA),
    "deepseekv3_v3": Family("<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "olmo3_instruct": Family("<|im_end|> </s>"),
    "phi3": Family("<|end|> </s>"),
    "smollm2": Family("<|im_end|>"),
    "mistral v3": Family("</s>", '[TOOL_CALLS][{"name":"find","arguments":{"who":"Ada"}}]'),
    "mistral v11": Family("</s>", '[TOOL_CALLS]find[CALL_ID]abc123def[ARGS]{"who":"Ada"}'),
    "mistral v13": Family("</s>", '[TOOL_CALLS]find[ARGS]{"who":"Ada"}'),
    "kimi": Family(
        "<|im_end|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>"
        '{"who":"Ada"}<|tool_call_end|><|tool_calls_section_end|>',
    ),
}
WITH_TOOLS = [name for name, family in FAMILIES.items() if family.call]
WHO = {"type": "object", "properties": {"who": {"type": "string", "description": "A name."}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": WHO}}]
FIND_ADA = {"name": "find", "arguments": {"who": "Ada"}}
ASKED = [user("Where?")]


def source_of(name):
    if not name.startswith("mistral "):
        return KIMI if name == "kimi" else (TEMPLATES / f"{name}.jinja").read_text()
    version = TokenizerVersion(name.split()[1])
    thinks = version == TokenizerVersion.v13
    return generate_chat_template(False, version, False, False, thinks, None, False, True, None, None, None)


@cache
def tokenizer_of(name):
    """A token for each byte, and for each control token of the template."""
    source, letters = source_of(name), sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *sorted(set(CONTROL_TOKEN.findall(source)))])
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **special)


def chat_of(name, *replies):
    stops = FAMILIES[name].stops.split()
    return scripted_chat(tokenizer_of(name), [each + stops[0] for each in replies], stops, tokens=10_000)


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def conversations_of(name):
    """One as data or an agent may have it, and the same with every field that the template reads."""
    family, own_id = FAMILIES[name], "functions.find:0" if name == "kimi" else "abc123def"
    given = [{"role": "system", "content": "Be brief."}, *ASKED]
    full = list(given)
    if family.call:
        call = assistant("", tool_calls=[{"id": "abc123def", "type": "function", "function": FIND_ADA}])
        result = {"role": "tool", "tool_call_id": "abc123def", "content": "Oslo"}
        given += [call | ({"reasoning": "Hm"} if family.reasons else {}), result]
        thought = {"reasoning_content": "Hm", "thinking": "Hm"} if family.reasons else {}
        call = call | thought | {"tool_calls": [call["tool_calls"][0] | {"id": own_id}]}
        full += [call, result | {"name": "find", "tool_call_id": own_id}]
    rest = [assistant("In Oslo."), user("Sure?"), assistant("Yes.")]
    return given + rest, full + rest


def policy_of(tokenizer, vision=None):
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=10_000)
    return Policy("", Path(), config, tokenizer, vision=vision)


def contexts_in(example):
    """Of each stretch of trained tokens."""
    return [
        example.ids + ids[:at]
        for ids, mask, _ in sequences_of(example.answer)
        for at in range(len(ids))
        if mask[at] and not (at and mask[at - 1])
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_prompts_agents_sft_dpo_and_reward_models_read_what_transformers_writes(name, tmp_path):
    tokenizer, (given, full) = tokenizer_of(name), conversations_of(name)
    tools = TOOLS if FAMILIES[name].call else None
    places = [at for at, message in enumerate(given) if message["role"] == "assistant"]

    def written(messages, **options):
        return tokenizer.apply_chat_template(messages, tools, **options)["input_ids"]

    def examples(settings, masked, **row):
        file = write_jsonl(tmp_path / "rows.jsonl", [row | {"tools": tools}])
        return load_examples(settings(train=str(file)), "train", policy_of(tokenizer), masked)[0]

    expected = [written(full[:at], add_generation_prompt=True) for at in places]
    file = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": given[:at], "tools": tools} for at in places])
    prompts = load_prompts(DataSettings(train=str(file)), "train", tokenizer, 10_000)
    assert [each.ids for each in prompts] == expected
    chat = chat_of(name, *["?"] * len(places))
    for at in places:
        ask(chat, given[:at], tools)
    assert [each.context.tolist() for each in chat.asks] == expected
    assert contexts_in(examples(SFTDataSettings, True, messages=given)) == expected

    pair = {"chosen": given, "rejected": [*given[:-1], assistant("No.")]}
    assert contexts_in(examples(PairDataSettings, True, **pair)) == 2 * expected[-1:]
    scored = examples(PairDataSettings, False, **pair)
    assert scored.ids + scored.answer[0][0].ids == written(full)


@pytest.mark.parametrize(
    ("name", "model_type", "stop", "role"),
    [
        ("qwen2_5_vl", "qwen2_5_vl", "<|im_end|>", "user"),
        ("qwen3_vl", "qwen3_vl", "<|im_end|>", "tool"),
        ("qwen3_5_think", "qwen3_5", "<|im_end|>", "tool"),
        ("gemma3", "gemma3", "<end_of_turn>", "user"),
        ("smolvlm", "idefics3", "<end_of_utterance>", "user"),
    ],
)
def test_images_stand_where_the_published_template_puts_them(name, model_type, stop, role, tmp_path):
    family, tokenizer = VISION_FAMILIES[model_type], deepcopy(tokenizer_of(name))
    tokenizer.add_tokens([family.marker, family.placeholder, stop], special_tokens=True)
    options = {**family.fixed, **family.adjustable, "do_image_splitting": False}
    processor = ImageProcessor(model_type, options, tokenizer.convert_tokens_to_ids(family.placeholder), 1)
    rules, images = ImageRules(processor), [tiny_image(56, 56), tiny_image(112, 56)]
    first, second = ({"type": "image", "image": data_url(each)} for each in images)
    said = [
        ("system", ["Be brief."]),
        ("user", [first, "Where?"]),
        ("assistant", ["Closer."]),
        (role, ["Here: ", second]),
        ("assistant", ["Oslo."]),
    ]
    messages = [
        {"role": who, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}
        for who, parts in said
    ]

    def assert_written(ids, spans, turns, **options):
        start, *pieces = tokenizer.apply_chat_template(turns, tokenize=False, **options).split(family.marker)
        text = start + "".join(processor.expand(x) + rest for x, rest in zip(images, pieces, strict=True))
        assert tokenizer.decode(ids) == text
        assert [(x.image, ids[x.start : x.stop]) for x in spans] == [
            (x, [processor.token_id] * processor.count(x)) for x in images
        ]

    file = str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": messages[:4], "completion": messages[4:]}]))
    (prompt,) = load_prompts(DataSettings(train=file), "train", tokenizer, 10_000, images=rules)
    assert_written(prompt.ids, prompt.images, messages[:4], add_generation_prompt=True)

    policy = policy_of(tokenizer, SimpleNamespace(processor=processor))
    (example,) = load_examples(SFTDataSettings(train=file), "train", policy, masked=True)
    assert_written(example.ids + example.answer[0][0].ids, example.images, messages)

    reply = {"qwen3_5_think": "\n</think>\n\n", "smolvlm": " "}.get(name, "") + "Closer."
    chat = scripted_chat(tokenizer, [reply + stop] * 2, [stop], tokens=10_000, images=rules)
    ask(chat, [*messages[:2], ask(chat, messages[:2]), messages[3]])
    assert (chat.asks[1].context.tolist(), chat.asks[1].images) == (prompt.ids, prompt.images)


# The larger Gemma 4 drop their cue's empty reasoning from the history, so their episodes branch at a call.
@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if name != "gemma4_v10"])
def test_a_call_is_read_and_the_model_goes_on_from_its_own_spelling(name):
    chat = chat_of(name, FAMILIES[name].call, "?")
    chat.renderer.format.require_shown_tools()
    reply = ask(chat, ASKED, TOOLS)
    (call,) = reply["tool_calls"]
    assert (reply["content"], call["function"]) == ("", FIND_ADA)
    assert reply.get("reasoning_content") == ("Hm" if FAMILIES[name].reasons else None)
    ask(chat, [*ASKED, reply, {"role": "tool", "tool_call_id": call["id"], "content": "Oslo"}], TOOLS)
    first, second = chat.asks
    assert second.context[: len(first.tokens)].tolist() == first.tokens.tolist()
    assert "Oslo" in tokenizer_of(name).decode(second.context[len(first.tokens) :])


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_model_reads_that_its_call_lacks_an_end(name):
    broken = re.sub(r"(?s)(.*)(\}|</parameter>|</arg_value>)", r"\1", FAMILIES[name].call)
    chat = chat_of(name, broken, "?")
    reply = ask(chat, ASKED, TOOLS)
    assert chat.counts["malformed_calls"] == 1
    ask(chat, [*ASKED, reply, {"role": chat.renderer.format.error_role, "content": "Bad call."}], TOOLS)
    assert "Bad call." in tokenizer_of(name).decode(chat.asks[1].context)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in [*WITH_TOOLS, "olmo3_instruct"]])
def test_tools_are_refused_under_a_template_that_would_not_show_them(name):
    with pytest.raises(UserError, match=r"model\.path"):
        chat_of(name).renderer.format.require_shown_tools()


@pytest.mark.parametrize(
    ("name", "said"), [("qwen3", "<think>\n\n</think>\n\n"), ("qwen3_5_think", "\n</think>\n\n")]
)
def test_empty_reasoning_is_no_part_of_the_answer(name, said):
    chat, later = chat_of(name, said + "Here.", "?"), [*ASKED, assistant("Here."), user("Sure?")]
    assert ask(chat, ASKED) == later[1]
    ask(chat, later)
    expected = tokenizer_of(name).apply_chat_template(later, add_generation_prompt=True)["input_ids"]
    assert chat.asks[1].context.tolist() == expected


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma4", "<|channel>thought\nHm\n<channel|>Here.<turn|>"),
        ("mistral v13", "[THINK]Hm[/THINK]Here.</s>"),
    ],
)
def test_reasoning_is_trained_under_the_familys_own_tags(name, reply):
    (text,) = Renderer(tokenizer_of(name)).trained(ASKED, [assistant("Here.", reasoning_content="Hm")])
    assert text.text[slice(*text.trained[0])] == reply


def test_gpt_oss_learns_to_reason_in_its_channel_after_a_call_too():
    given, _ = conversations_of("gptoss")
    answer = assistant("Here.", reasoning_content="So")
    text = Renderer(tokenizer_of("gptoss")).trained(given[:2], [*given[2:4], answer], {"tools": TOOLS})[-1]
    assert text.text[slice(*text.trained[-1])] == (
        "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Here.<|return|>"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_system_message_after_the_first_reaches_the_model(name):
    first, second = ({"role": role, "content": f"Rule of the {role}."} for role in ("system", "developer"))
    for messages in [first, second, *ASKED], [*ASKED, assistant("Here."), second, user("Sure?")]:
        assert second["content"] in Renderer(tokenizer_of(name)).prompt(messages).text
