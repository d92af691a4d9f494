"""Chat templates in two families' styles, a tokenizer for them, and stand-ins for the model."""

import asyncio
import json
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf.agents.endpoint.server import Endpoint, ServedChat
from rlhf.agents.episodes import Setup, Task
from rlhf.chat.images import ImageRules
from rlhf.chat.renderer import Renderer
from rlhf.chat.without_torch import BareTokenizer
from rlhf.config.agent import AgentSettings
from rlhf.config.reward import RewardSettings
from workers.completion import Completion

END = "<|end|>"
SPECIAL = ["<|start|>", END, "<|user|>", "<|assistant|>", "<|observation|>"]
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # control tokens that are not special
NO_IMAGES = ImageRules()
SERVER = Endpoint(lambda chat: asyncio.sleep(0))

# As Qwen3's: a line break follows each turn, and reasoning before the last user's turn is dropped.
CHATML = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% if tools %}<|start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|end|>\n"
    "{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As GLM's: no token ends a turn, so the model stops at the one that opens the next.
GLM = (
    "{% if tools %}tools{% endif %}{% for m in messages %}"
    "{{ {'user': '<|user|>', 'assistant': '<|assistant|>', 'tool': '<|observation|>'}[m.role] }}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """A token for each byte, and one for "ab"."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(PLAIN)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=template)


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def scripted_chat(
    tokenizer, replies, stops=(END,), tokens=1000, delay_s=0, server=SERVER, images=NO_IMAGES, **settings
):
    """Its model gives these replies, each a text or ids, in turn. `chat.asks` has what it was asked."""
    replies, asks = iter(replies), []
    stop_ids = tuple(tokenizer.convert_tokens_to_ids(list(stops)))
    agent = AgentSettings(fn="f.py:f", **settings)
    renderer = Renderer(
        BareTokenizer(tokenizer), format=agent.format, stop_ids=stop_ids, processor=images.processor
    )
    setup = Setup(agent, RewardSettings(), lambda: renderer, (), 4000, tokens, images=images)

    def sample(ask, tools):
        asks.append(ask)
        reply, future = next(replies), Future()
        whole = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        ids = np.array(whole[: ask.max_tokens], np.int32)
        response = Completion(ids, {"sampler_logprobs": -np.arange(1.0, len(ids) + 1)}, len(ids) < len(whole))
        future.set_running_or_notify_cancel()  # an engine goes on whether or not the caller waits
        asyncio.get_running_loop().call_later(delay_s, future.set_result, response)
        return future

    prompt = SimpleNamespace(messages=[], variables={}, message_images=())
    chat = ServedChat(renderer, setup, Task(0, prompt, 0, 0), sample, server)
    chat.asks = asks
    return chat


def turns_of(chat):
    return [call.turn for call in chat.history.calls]


def ask(chat, *arguments, **options):
    return asyncio.run(chat(*arguments, **options))
