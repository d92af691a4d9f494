"""One agent, written with each official client: it asks where Ada is, and lets the model look her up."""

import json

import agents
import anthropic
import openai

from tests.rlhf.agents.loops import user
from tests.rlhf.agents.scripts import END, call_of

agents.set_tracing_disabled(True)

SYSTEM, QUESTION = "Be brief.", "Where?"
WHO = {"type": "object", "properties": {"who": {"type": "string"}}, "required": ["who"]}
# The first is spelled otherwise than the template would, and has every part that a reply can have.
REPLIES = [
    '<think>Hm</think>Both:<tool_call>{"name":"find","arguments":{"who":"Ada"}}</tool_call>'
    + call_of("find", who="Bö")
    + END,
    f"<think>So</think>In Oslo.{END}",
]


def find(who: str) -> str:
    """Finds someone."""
    return f"{who} is in Oslo"


def connected(kind, chat, **options):
    library = anthropic if "Anthropic" in kind.__name__ else openai
    client = library.DefaultAsyncHttpxClient if "Async" in kind.__name__ else library.DefaultHttpxClient
    options = {"api_key": "-", "max_retries": 0, "http_client": client(trust_env=False)} | options
    return kind(base_url=chat.base_url, **options)


async def on_messages(chat, stream):
    messages, tools = [user(QUESTION)], [{"name": "find", "input_schema": WHO}]
    request = {"model": "any", "max_tokens": 500, "system": SYSTEM, "messages": messages, "tools": tools}
    async with connected(anthropic.AsyncAnthropic, chat) as client:
        while True:
            if stream:
                async with client.beta.messages.stream(**request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(**request)
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": find(**block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": reply.content}, user(results)]


async def on_responses(chat, stream):
    """As a stream it sends the whole conversation, and otherwise only what follows the last response."""
    tools = [{"type": "function", "name": "find", "parameters": WHO}]
    request = {"model": "any", "instructions": SYSTEM, "input": [user(QUESTION)], "tools": tools}
    async with connected(openai.AsyncOpenAI, chat) as client:
        while True:
            if stream:
                async with client.responses.stream(**request) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(**request)
            results = [
                {
                    "type": "function_call_output",
                    "call_id": x.call_id,
                    "output": find(**json.loads(x.arguments)),
                }
                for x in response.output
                if x.type == "function_call"
            ]
            if not results:
                return response.output_text
            if stream:
                request["input"] += [*response.output, *results]
            else:
                request |= {"input": results, "previous_response_id": response.id}


async def on_agents_sdk(chat, stream):
    async with connected(openai.AsyncOpenAI, chat) as client:
        model = agents.OpenAIResponsesModel("any", client)
        agent = agents.Agent("finder", instructions=SYSTEM, model=model, tools=[agents.function_tool(find)])
        if not stream:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        run = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        return run.final_output


CLIENTS = [on_messages, on_responses, on_agents_sdk]
