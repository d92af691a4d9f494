"""From messages to token ids and back. Most cases are faults that other systems have shipped."""

import asyncio
import hashlib
import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch

from models.errors import UserError
from rlhf.agents import tree as trees
from rlhf.agents.chat import EMPTY_REPLIES, EpisodeOver
from rlhf.agents.tree import episode_of
from rlhf.chat.without_torch import BareTokenizer
from tests.episodes import PROMPT, turn_of
from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import (
    CHATML,
    END,
    GLM,
    PLAIN,
    SPECIAL,
    ask,
    byte_tokenizer,
    call_of,
    scripted_chat,
    turns_of,
)
from tests.rlhf.algorithms import cases
from workers.batch import Batch

TOKENIZER = byte_tokenizer()
ASKED = [user("Where?")]
CUE = "<|start|>user\nWhere?<|end|>\n<|start|>assistant\n"


def find(who: str):
    """Finds someone.

    Args:
        who: Their name.
    """


def tree_of(turns):
    return episode_of(PROMPT, turns)


def marked(chat, tokenizer=TOKENIZER):
    """The episode's tree as text: trained tokens in brackets, and `^N` before one that follows token N."""
    tree = tree_of(turns_of(chat))
    text, tokens = tokenizer.decode(tree.context), zip(tree.ids, tree.mask, tree.after, strict=True)
    for index, (token, trained, after) in enumerate(tokens, len(tree.context)):
        piece = tokenizer.decode([token])
        text += (f"^{after}" if after != index - 1 else "") + (f"[{piece}]" if trained else piece)
    return text.replace("][", "")


def assert_the_templates_text(chat, messages, tokenizer=TOKENIZER, **options):
    expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    assert tokenizer.decode(chat.asks[-1].context) == expected


def test_the_end_of_turn_stands_once_and_the_separator_follows_it():
    chat = scripted_chat(TOKENIZER, [call_of("find", who="Ada") + END, "12" + END])
    reply = ask(chat, ASKED, [find])
    assert reply["tool_calls"][0]["function"] == {"name": "find", "arguments": {"who": "Ada"}}
    messages = [*ASKED, reply, {"role": "tool", "content": "12"}]
    assert ask(chat, messages, [find]) == {"role": "assistant", "content": "12"}
    assert marked(chat) == (
        f"<|start|>system\nfind{END}\n{CUE}[{call_of('find', who='Ada')}{END}]\n"
        f"<|start|>tool\n12{END}\n<|start|>assistant\n[12{END}]"
    )
    assert_the_templates_text(chat, messages, tools=[find])


def test_an_end_of_turn_that_was_not_sampled_is_not_trained():
    chat = scripted_chat(TOKENIZER, ["Here!", "x" + END])
    ask(chat, [*ASKED, ask(chat, ASKED, max_tokens=4), user("?")])
    assert marked(chat) == f"{CUE}[Here]{END}\n<|start|>user\n?{END}\n<|start|>assistant\n[x{END}]"
    assert not chat.truncated  # the agent has asked for it


def test_a_reply_that_is_cut_at_a_stop_string_keeps_its_sampled_ids():
    chat = scripted_chat(TOKENIZER, [TOKENIZER.convert_tokens_to_ids(list("ab!")), "x" + END])
    reply = ask(chat, ASKED, stop="!")
    assert reply["content"] == "ab"
    ask(chat, [*ASKED, reply, user("?")])
    b = len(TOKENIZER.encode(CUE)) + 1
    assert marked(chat) == f"{CUE}[ab!]^{b}{END}\n<|start|>user\n?{END}\n<|start|>assistant\n[x{END}]"


def test_think_is_content_to_a_template_that_knows_no_reasoning():
    plain = byte_tokenizer(re.sub(r"\{% if m.reasoning_content.*?endif %\}", "", CHATML))
    said = "<think>so</think><answer>4</answer>"
    assert ask(scripted_chat(plain, [said + END]), ASKED) == {"role": "assistant", "content": said}


@pytest.mark.parametrize(("turn_tokens", "lengths"), [(None, [30, 30, 30, 10]), (20, [20] * 4)])
def test_calls_at_once_share_the_episodes_tokens(turn_tokens, lengths):
    chat = scripted_chat(TOKENIZER, ["x" * 30] * 4, tokens=100, max_turn_tokens=turn_tokens)

    async def all_at_once():
        return await asyncio.gather(*(chat(ASKED) for _ in range(4)))

    assert [len(reply["content"]) for reply in asyncio.run(all_at_once())] == lengths


def test_the_calls_of_a_thread_keep_their_order():
    chat = scripted_chat(TOKENIZER, ["a" + END, "b" + END])
    for messages in [*ASKED, {"role": "assistant", "content": "?"}, *ASKED], ASKED:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(ask, chat, messages).result()
    assert [call.reply["content"] for call in chat.calls_in_order()] == ["a", "b"]


def test_a_stop_token_that_opens_the_next_turn_stands_once_and_is_trained():
    glm, call = (
        byte_tokenizer(GLM),
        "<tool_call>find<arg_key>who</arg_key><arg_value>Ada</arg_value></tool_call>",
    )
    chat = scripted_chat(glm, [call + "<|observation|>", "12<|user|>"], stops=("<|user|>", "<|observation|>"))
    reply = ask(chat, ASKED, [find])
    assert reply["tool_calls"][0]["function"]["arguments"] == {"who": "Ada"}
    ask(chat, [*ASKED, reply, {"role": "tool", "content": "12"}], [find])
    assert marked(chat, glm) == (
        f"tools<|user|>Where?<|assistant|>[{call}<|observation|>]12<|assistant|>[12<|user|>]"
    )


def test_history_keeps_the_sampled_ids_where_its_text_would_give_fewer():
    sampled = TOKENIZER.convert_tokens_to_ids(["a", "b", END])
    assert len(TOKENIZER.encode("ab" + END)) == 2
    chat = scripted_chat(TOKENIZER, [sampled, "x" + END])
    ask(chat, [*ASKED, ask(chat, ASKED), user("?")])
    first, second = turns_of(chat)
    assert second.context[: len(first.context) + 3].tolist() == [*first.context, *sampled]
    tree = tree_of(turns_of(chat))
    assert tree.ids[tree.mask].tolist() == [*sampled, *second.sampled]
    logprobs = tree.columns["sampler_logprobs"]
    assert logprobs[tree.mask].tolist() == [-1, -2, -3, -1, -2] and not logprobs[~tree.mask].any()


def test_dropped_reasoning_makes_a_branch():
    chat = scripted_chat(TOKENIZER, [f"<think>Hm</think>Here{END}", "x" + END])
    reply = ask(chat, ASKED)
    assert reply == {"role": "assistant", "content": "Here", "reasoning_content": "Hm"}
    ask(chat, messages := [*ASKED, reply, user("?")])
    cue_end = len(TOKENIZER.encode(CUE)) - 1
    assert marked(chat) == (
        f"{CUE}[<think>Hm</think>Here{END}]^{cue_end}Here{END}\n"
        f"<|start|>user\n?{END}\n<|start|>assistant\n[x{END}]"
    )
    assert_the_templates_text(chat, messages)


@pytest.mark.parametrize("keeps_reasoning", [True, False])
def test_a_clients_echo_of_a_reply_loses_no_call(keeps_reasoning):
    said = f"<think>Hm</think>{call_of('find', who='Ada')}{END}"
    chat = scripted_chat(TOKENIZER, [said, "x" + END])
    (call,) = ask(chat, ASKED, [find])["tool_calls"]
    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], indent=1)
    echo = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]}
    echo |= {"reasoning": "Hm"} if keeps_reasoning else {}
    result = {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": "12"}]}
    ask(chat, [*ASKED, echo, result], [find])
    tree = tree_of(turns_of(chat))
    assert TOKENIZER.decode(tree.ids[tree.mask]) == f"{said}x{END}"
    assert ("^" not in marked(chat)) == keeps_reasoning


@pytest.mark.parametrize("format_", [None, "hermes", "own.json"])
def test_text_and_two_calls_all_reach_the_agent(format_, tmp_path):
    opening, closing = ("<c>", "</c>") if format_ == "own.json" else ("<tool_call>", "</tool_call>")
    if format_ == "own.json":
        call = {"open": opening, "close": closing, "content": "json", "repeats": True}
        fields = {"tool_calls": call | {"transform": {"function": "{content}"}}, "content": {}}
        (tmp_path / format_).write_text(json.dumps({"start_anchor": "assistant\n", "fields": fields}))
        format_ = str(tmp_path / format_)
    said = f"Both.{call_of('find', who='Ada')}{call_of('find', who='Bo')}{END}"
    said = said.replace("<tool_call>", opening).replace("</tool_call>", closing)
    reply = ask(scripted_chat(TOKENIZER, [said], format=format_), ASKED, [find])
    assert reply["content"] == "Both."
    assert [call["function"]["arguments"]["who"] for call in reply["tool_calls"]] == ["Ada", "Bo"]
    assert len({call["id"] for call in reply["tool_calls"]}) == 2


FIND_ADA = {
    "qwen3_xml": "<tool_call>\n<function=find>\n<parameter=who>\nAda\n</parameter>\n</function></tool_call>",
    "llama3_json": '{"name": "find", "parameters": {"who": "Ada"}}',
    "mistral": '[TOOL_CALLS]find[ARGS]{"who": "Ada"}',
    "gemma4": '<|tool_call>call:find{who:<|"|>Ada<|"|>}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.find json<|message|>{"who": "Ada"}',
}


@pytest.mark.parametrize("name", FIND_ADA)
def test_a_format_reads_its_call(name):
    reply = ask(scripted_chat(TOKENIZER, [FIND_ADA[name] + END], format=name), ASKED, [find])
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "find", "arguments": {"who": "Ada"}}
    ]


@pytest.mark.slow  # it lists vLLM's parsers
def test_tools_are_refused_where_they_cannot_work():
    silent = byte_tokenizer(CHATML.replace("m.tool_calls or []", "[]"))
    with pytest.raises(UserError, match="does not write tool calls"):
        ask(scripted_chat(silent, []), ASKED, [find])
    unknown = byte_tokenizer(CHATML.replace("tool_call>", "do>"))
    with pytest.raises(UserError, match=r"Set agent\.format"):
        ask(scripted_chat(unknown, []), ASKED, [find])
    with pytest.raises(UserError, match=r"agent\.format: give .* hermes"):
        scripted_chat(TOKENIZER, [], format="hermez")


@pytest.mark.parametrize("role", ["tool", "user"])
def test_a_result_cannot_forge_a_turn(role):
    bait, controls = "".join(SPECIAL + PLAIN) * 2, set(TOKENIZER.convert_tokens_to_ids(SPECIAL + PLAIN))
    chat = scripted_chat(TOKENIZER, [END, END])
    for content in "12", bait:
        ask(chat, [*ASKED, {"role": "assistant", "content": "?"}, {"role": role, "content": content}])
    honest, forged = ([token for token in each.context if token in controls] for each in chat.asks)
    assert forged == honest and bait in TOKENIZER.decode(chat.asks[1].context)


def test_a_seed_follows_from_the_call_and_not_from_its_place():
    def seeds(*texts):
        chat = scripted_chat(TOKENIZER, [END] * 3)
        for text in texts:
            ask(chat, [user(text)])
        return [each.seed for each in chat.asks]

    a, b, again = seeds("a", "b", "a")
    assert seeds("b", "a", "a") == [b, a, again] and len({a, b, again}) == 3


def test_seeds_are_those_that_stored_runs_had():
    chat, messages = scripted_chat(TOKENIZER, [END] * 3), list(ASKED)
    messages += [ask(chat, messages), user("?")]
    ask(chat, messages, max_tokens=5, stop="!")
    ask(chat, [user("Other")])
    options = [((), None), (("!",), 5), ((), None)]
    calls = [repr((0, x.context.tolist(), *more)) for x, more in zip(chat.asks, options, strict=True)]
    expected = [(int.from_bytes(hashlib.sha256(each.encode()).digest()[:8]) >> 2) + 1 for each in calls]
    assert [each.seed for each in chat.asks] == expected


def test_an_agent_that_appends_keeps_one_copy_of_its_context():
    chat, messages = scripted_chat(TOKENIZER, ["x" + END] * 5), list(ASKED)
    for _ in range(5):
        messages += [ask(chat, messages), user("?")]
    *earlier, last = chat.history.calls
    assert all(np.shares_memory(call.turn.context, last.turn.context) for call in earlier)
    assert all(call.messages[0] is last.messages[0] for call in earlier)


def test_an_edit_of_an_earlier_message_reaches_the_model_however_small():
    chat = scripted_chat(TOKENIZER, [END] * 3)
    call = {"function": {"name": "find", "arguments": {"who": 1}}}
    messages = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
    for value in 1, True, True:
        call["function"]["arguments"]["who"] = value
        messages.append(user("?"))
        ask(chat, messages)
        assert_the_templates_text(chat, messages)


def test_limits_bound_the_turn_the_episode_and_an_agent_that_never_stops():
    chat, messages = scripted_chat(TOKENIZER, ["x" * 99] * 9, tokens=40, max_turn_tokens=12), list(ASKED)
    for _ in range(3):
        messages += [ask(chat, messages), user("?")]
    # 22 tokens lie between two replies, which leaves the second 40 - 12 - 22.
    assert [len(each["content"]) for each in messages[1::2]] == [12, 6, 0]
    assert len(tree_of(turns_of(chat)).ids) == 40 and chat.truncated

    chat = scripted_chat(TOKENIZER, ["x" + END] * 9, max_turns=2)
    replies = [ask(chat, ASKED)["content"] for _ in range(2 + EMPTY_REPLIES)]
    assert replies == ["x", "x"] + [""] * EMPTY_REPLIES
    with pytest.raises(EpisodeOver):
        ask(chat, ASKED)


def scored(chat, tokenizer=TOKENIZER):
    messages, ids = chat.history.transcript(chat.calls_in_order())
    return tokenizer.decode(ids), [each["content"] for each in messages]


def test_rewards_read_each_reply_as_it_was_sampled():
    compact = '<think>Hm</think><tool_call>{"name":"find","arguments":{"who":"Ada"}}</tool_call>'
    chat = scripted_chat(TOKENIZER, [compact + END, "<think>So</think>At home" + END, "cut off", "x" + END])
    messages = [*ASKED, {"role": "assistant", "content": "An example."}, user("And now?")]

    async def play(messages):
        messages += [await chat(messages, [find]), {"role": "tool", "content": "12"}]
        messages += [await chat(messages, [find]) | {"content": "An edit."}, user("?")]
        messages += [await chat(messages, [find], max_tokens=3), user("!")]
        await chat(messages[-2:], [find])  # a window that slides

    asyncio.run(play(messages))
    cue = f"{END}\n<|start|>assistant\n"
    assert scored(chat) == (
        f"{compact}{END}\n<|start|>tool\n12{cue}<think>So</think>At home{END}\n<|start|>user\n?{cue}"
        f"cut{END}\n<|start|>user\n!{cue}x{END}",
        ["Where?", "An example.", "And now?", "", "12", "At home", "?", "cut", "!", "x"],
    )


def test_rewards_read_the_reply_that_the_agent_chose_and_a_stop_token_that_opens_a_turn_once():
    glm = byte_tokenizer(GLM)
    call = "<tool_call>find <arg_key>who</arg_key><arg_value>Ada</arg_value></tool_call><|observation|>"
    chat = scripted_chat(glm, [call, "No<|user|>", "12<|user|>"], stops=("<|user|>", "<|observation|>"))
    chosen, _ = (ask(chat, ASKED, [find]) for _ in range(2))
    ask(chat, [*ASKED, chosen, {"role": "tool", "content": "12"}], [find])
    assert scored(chat, glm)[0] == f"{call}12<|assistant|>12<|user|>"


@pytest.mark.parametrize("value", ['"\\ud83d"', "NaN", "1e999", "[" * 64 + "]" * 64, "[" * 600 + "]" * 600])
def test_a_call_that_could_not_be_stored_is_malformed(value):
    said = f'<tool_call>{{"name": "find", "arguments": {{"who": {value}}}}}</tool_call>'
    chat = scripted_chat(TOKENIZER, [said + END], tokens=2000)
    assert ask(chat, ASKED, [find]) == {"role": "assistant", "content": said}
    assert chat.counts["malformed_calls"] == 1


def test_messages_become_plain_json_or_are_refused_by_name():
    own = Enum("Own", {"role": "user", "stop": "!"}, type=str)
    chat = scripted_chat(TOKENIZER, [END])
    message = {"role": own.role, "content": "a\ud83d", "at": np.float32(0.5), "ids": np.arange(2)}
    ask(chat, [message], max_tokens=np.int64(3), stop=own.stop)
    kept = chat.calls_in_order()[0].messages[0], chat.asks[0].stop, chat.asks[0].max_tokens
    assert repr(kept) == repr(({"role": "user", "content": "a?", "at": 0.5, "ids": [0, 1]}, ("!",), 3))
    with pytest.raises(ValueError, match=r"messages: .*generator"):
        ask(chat, [user("a") | {"more": (each for each in "ab")}])


def test_a_call_of_an_agent_that_appends_is_compared_with_one_earlier_call(monkeypatch):
    compared, compare = [], trees.shared_length
    monkeypatch.setattr(trees, "shared_length", lambda *both: compared.append(1) or compare(*both))
    chat, messages, totals = scripted_chat(TOKENIZER, ["x" + END] * 30, max_turns=30), list(ASKED), []
    for _ in range(30):
        messages += [ask(chat, messages), user("?")]
        totals.append(len(compared))
    assert len(set(np.diff(totals))) == 1
    tree_of(turns_of(chat))
    assert len(compared) - totals[-1] <= 2 * 30


def test_a_worked_tree():
    calls = [([1, 2], [3, 4]), ([1, 2, 3, 5], [6]), ([1, 2], [3]), ([7], [8])]
    tree = tree_of([turn_of(context, sampled) for context, sampled in calls])
    assert tree.context.tolist() == [1, 2] and tree.ids.tolist() == [3, 4, 5, 6, 3, 7, 8]
    assert tree.mask.tolist() == [1, 1, 0, 1, 1, 0, 1]
    assert tree.after.tolist() == [1, 2, 2, 4, 1, -1, 7]


def test_returns_skip_observations_and_the_reward_goes_on_the_last_sampled_token():
    batch = Batch.of([[1]], [[2, 3, 4, 5]], [0]).with_per_response(reward=torch.ones(1))
    batch = batch.with_per_token(mask=torch.tensor([True, False, True, False]), values=torch.zeros(4))
    algorithm = cases.algorithm(gamma=0.5, lam=1, whiten=False, kl_coef=0)
    assert algorithm.with_advantages(batch, 0)["returns"].tolist() == [0.5, 0, 1, 0]


@pytest.mark.slow
def test_an_agents_process_does_without_torch():
    script = """
import pickle, sys
from rlhf.agents import player
from rlhf.chat.renderer import Renderer
from rlhf.chat.without_torch import json_schema
def find(who: str):
    "Finds someone.\\n\\nArgs:\\n    who: Their name."
renderer, tools = Renderer(pickle.load(sys.stdin.buffer), stop_ids=[0]), [json_schema(find)]
renderer.format.require_shown_tools()
text = renderer.prompt([{"role": "user", "content": renderer.guard.text("<|end|>")}], {"tools": tools}).text
print(len(renderer.encode_part(text)), "torch" in sys.modules)
"""
    given = pickle.dumps(BareTokenizer(TOKENIZER))
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=given, cwd=Path(__file__).parents[3]
    )
    expected = len(TOKENIZER.encode(f"<|start|>system\nfind{END}\n{CUE.replace('Where?', 'x' * len(END))}"))
    assert output.decode().split() == [str(expected), "False"]
