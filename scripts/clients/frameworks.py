"""A tool loop and a structured answer in each framework, on each route that it has.

This runs in the frameworks' own environment, so it imports nothing of Beamwright's.
"""

import asyncio
import sys
import traceback
from functools import partial
from typing import Literal

import agents
import openai
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODEL = sys.argv[1]
QUESTION = "What is the weather in Paris?"
asked_cities: list[str] = []


class Verdict(BaseModel):
    """Whether it is sunny."""

    is_sunny: bool
    city: Literal["Paris", "Tokyo"]


def get_weather(city: Literal["Paris", "Tokyo"]) -> str:
    """Gives the weather in a city."""
    asked_cities.append(city)
    return "Sunny."


async def openai_agents(route: str, streams: bool) -> tuple[object, object]:
    is_default = route == "responses"
    model = MODEL if is_default else agents.OpenAIChatCompletionsModel(MODEL, openai.AsyncOpenAI())

    async def run(**options: object) -> object:
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", model=model, **options)
        if not streams:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return await run(tools=[agents.function_tool(get_weather)]), await run(output_type=Verdict)


async def langchain(route: str, streams: bool) -> tuple[object, object]:
    options = {"use_responses_api": True} if route == "responses" else {}
    chat, weather = ChatOpenAI(model=MODEL, streaming=streams, **options), tool(get_weather)
    messages = [HumanMessage(QUESTION)]
    for _ in range(10):
        messages.append(reply := await chat.bind_tools([weather]).ainvoke(messages))
        if not reply.tool_calls:
            break
        messages += map(weather.invoke, reply.tool_calls)
    return reply.text, await chat.with_structured_output(Verdict).ainvoke(QUESTION)


async def pydantic(route: str, streams: bool) -> tuple[object, object]:
    provider = {"chat": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}

    async def ignore(_: object, events: object) -> None:
        async for _ in events:
            pass

    async def run(**options: object) -> object:
        agent = pydantic_ai.Agent(f"{provider[route]}:{MODEL}", **options)
        return (await agent.run(QUESTION, event_stream_handler=ignore if streams else None)).output

    return await run(tools=[get_weather]), await run(output_type=Verdict)


RUNS = {
    f"{name} on {route}{', streamed' * streams}": partial(run, route, streams)
    for name, run, routes in (
        ("openai-agents", openai_agents, ("responses", "chat")),
        ("langchain-openai", langchain, ("chat", "responses")),
        ("pydantic-ai", pydantic, ("responses", "chat", "messages")),
    )
    for route in routes
    for streams in (False, True)
}


async def main() -> int:
    failures = 0
    for name, run in RUNS.items():
        asked_cities.clear()
        try:
            answer, verdict = await run()
            is_done = bool(asked_cities and answer) and isinstance(verdict, Verdict)
            print(
                f"{'ok' if is_done else 'FAILED':7}{name}: {asked_cities} {answer!r:.40} {verdict}"
            )
        except Exception:
            is_done = False
            print(f"FAILED {name}: {traceback.format_exc(limit=-2)}")
        failures += not is_done
    return failures


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
