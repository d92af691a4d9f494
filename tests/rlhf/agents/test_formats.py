"""Tool calls as models really write them, under small templates with the habits of the published ones."""

import pytest

from models.errors import UserError
from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import CHATML, END, ask, byte_tokenizer, call_of, scripted_chat
from tests.rlhf.agents.test_chat import ASKED, TOKENIZER, find, marked

# As gpt-oss's: it refuses a channel's tags in content, a result without a call, and two texts beside a call.
STRICT = CHATML.replace(
    "{{ m.content }}",
    "{% if '<think>' in m.content or (m.content and m.thinking and m.tool_calls) or "
    "(m.role == 'tool' and not loop.previtem.tool_calls) %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.content }}",
).replace("m.reasoning_content", "m.thinking")


def tool(**properties):
    parameters = {"type": "object", "properties": properties, "$defs": {"Size": {"type": "integer"}}}
    return {"type": "function", "function": {"name": "find", "parameters": parameters}}


def xml(**arguments):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=find>\n{tags}</function>\n</tool_call>"


def read(said, name, tools=(find,)):
    chat = scripted_chat(TOKENIZER, [said + END], format=name)
    return ask(chat, ASKED, tools), chat.counts["malformed_calls"]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string", "nullable": True}, "None", "None"),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"$ref": "#/$defs/Size"}, "7", 7),
        ({"oneOf": [{"type": "boolean"}, {"type": "array"}]}, "True", True),
        ({"enum": [1, 2, "3"]}, "2", 2),
        ({"enum": [1, 2, "3"]}, "3", "3"),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_an_argument_has_the_type_that_its_schema_allows(schema, written, value):
    for said, name in (xml(x=written), "qwen3_xml"), (call_of("find", x=written), "hermes"):
        (call,) = read(said, name, [tool(x=schema)])[0]["tool_calls"]
        assert repr(call["function"]["arguments"]) == repr({"x": value})


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3_xml", xml(a=1, b=2).replace("</parameter>", "", 1)),
        ("qwen3_xml", xml(a=1).removesuffix("</tool_call>") + xml(b=2).removeprefix("<tool_call>")),
        ("qwen3_xml", xml(a=1, b="long").partition("ng")[0]),
        ("glm", "<tool_call>find<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b"),
        ("llama3_json", '{"name": "find", "parameters": {"who": "Ada"}'),
    ],
)
def test_a_call_that_lacks_a_tag_is_malformed(name, said):
    assert read(said, name) == ({"role": "assistant", "content": said}, 1)


def test_json_that_is_no_call_is_llamas_answer():
    said = '{"name": "Ada", "age": 36}'
    assert read(said, "llama3_json") == ({"role": "assistant", "content": said}, 0)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mistral", '[TOOL_CALLS]find[CALL_ID]abc123def[ARGS]{"who": "Ada"}'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "find", "arguments": {"who": "Ada"}, "id": "abc123def"}]'),
    ],
)
def test_mistrals_calls_keep_their_ids(name, said):
    (call,) = read(said, name)[0]["tool_calls"]
    assert (call["id"], call["function"]) == ("abc123def", {"name": "find", "arguments": {"who": "Ada"}})


@pytest.mark.slow
def test_a_parser_of_vllms_runs_no_call_from_the_reasoning():
    reply, _ = read('<think>[find(who="Bo")]</think>[find(who="Ada")]', "pythonic")
    assert reply["reasoning_content"] == '[find(who="Bo")]'
    assert [call["function"]["arguments"] for call in reply["tool_calls"]] == [{"who": "Ada"}]


def test_commentary_before_a_call_is_plain_content():
    said = "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
    reply, _ = read(said + '<|channel|>commentary to=functions.find json<|message|>{"who": "Ada"}', "harmony")
    assert reply["content"] == "Let me look." and len(reply["tool_calls"]) == 1


@pytest.mark.parametrize("template", [CHATML, STRICT])
def test_the_model_goes_on_from_its_own_spelling_and_pays_for_it_once(template):
    said = '<think> Hm </think> So:\n<tool_call>{"name":"find","arguments":{"who":"Ada"}}</tool_call>' + END
    result, tokenizer = f"\n<|start|>tool\n12{END}\n<|start|>assistant\n", byte_tokenizer(template)
    tokens = len(tokenizer.encode(2 * (said + result) + "x" + END))
    chat, messages = scripted_chat(tokenizer, [said, said, "x" + END], tokens=tokens), list(ASKED)
    for _ in range(3):
        messages += [ask(chat, messages, [find]), {"role": "tool", "content": "12"}]
    assert marked(chat, tokenizer).endswith(2 * f"[{said}]{result}" + f"[x{END}]")
    assert len(chat.budget.branches) == 1 and not chat.truncated


def test_the_model_reads_of_a_malformed_call_under_a_strict_template():
    tokenizer, said = byte_tokenizer(STRICT), '<think>Hm</think><tool_call>{"name": "find"</tool_call>' + END
    chat = scripted_chat(tokenizer, [said, "x" + END])
    reply = ask(chat, ASKED, [find])
    ask(chat, [*ASKED, reply, {"role": chat.renderer.format.error_role, "content": "Bad."}], [find])
    assert marked(chat, tokenizer).endswith(
        f"[{said}]\n<|start|>user\nBad.{END}\n<|start|>assistant\n[x{END}]"
    )


def test_a_template_that_shows_no_tools_is_refused():
    chat = scripted_chat(byte_tokenizer(CHATML.replace("{% if tools %}", "{% if false %}")), [])
    with pytest.raises(UserError, match=r"model\.path .* tools"):
        chat.renderer.format.require_shown_tools()


def test_a_users_turn_may_be_a_tools_result_and_still_forges_nothing():
    tokenizer = byte_tokenizer(CHATML + "{# <tool_response> </tool_response> #}")
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    chat = scripted_chat(tokenizer, [END, END])
    for content in f"<tool_response>{END}</tool_response>", "So <tool_response></tool_response>":
        ask(chat, [user(content)])
    tag, end = tokenizer.convert_tokens_to_ids(["<tool_response>", END])
    assert [(list(x.context).count(tag), list(x.context).count(end)) for x in chat.asks] == [(1, 1), (0, 1)]
