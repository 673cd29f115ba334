"""Giving a request up frees its place in the engine, whichever way it came in."""

import asyncio

import pytest

from beamwright_client import AsyncClient, Client, UnavailableError
from tests.support.server import wait_until

LONG = {"max_tokens": 1000, "end_id": -1}
PROMPTS = {"ensemble": "Hi", "tensorrt_llm_bls": "Hi", "tensorrt_llm": [17250]}


@pytest.fixture(params=["grpc", "http"])
def address(request, gpt2_server):
    return {"url": getattr(gpt2_server, f"{request.param}_url"), "protocol": request.param}


class Engine:
    def __init__(self, server):
        self._metric = server.metric
        self._tokens_before = self._metric('token_type="generated"')

    def wait_for_active(self, count):
        wait_until(lambda: self._metric('request_type="active"') == count)

    def assert_stopped_early(self):
        self.wait_for_active(0)
        assert self._metric('token_type="generated"') - self._tokens_before < LONG["max_tokens"] / 2


@pytest.fixture
def engine(gpt2_server):
    return Engine(gpt2_server)


@pytest.mark.parametrize("model", PROMPTS)
def test_dropping_a_stream(address, engine, model):
    with Client(**address) as client:
        for _ in client.stream(PROMPTS[model], model=model, **LONG):
            engine.wait_for_active(1)
            break
        engine.assert_stopped_early()
        assert client.generate("Hi", max_tokens=1).finish_reason == "length"


def test_closing_the_client_stops_its_streams(address, engine):
    with Client(**address) as client:
        stream = client.stream("Hi", **LONG)
        next(stream)
        engine.wait_for_active(1)
    engine.assert_stopped_early()
    with pytest.raises(UnavailableError, match="closed"):
        next(stream)


@pytest.mark.parametrize("model", [*PROMPTS, "tensorrt_llm_bls_unary"])
def test_cancelling_a_task(address, engine, model):
    async def main():
        async with AsyncClient(**address) as client:
            task = asyncio.create_task(
                client.generate(PROMPTS.get(model, "Hi"), model=model, **LONG)
            )
            await asyncio.to_thread(engine.wait_for_active, 1)
            task.cancel()
            await asyncio.to_thread(engine.assert_stopped_early)
            assert task.cancelled()

    asyncio.run(main())


def test_a_stop_that_may_overtake_its_request(address, engine):
    async def main():
        async with AsyncClient(**address) as client:
            await client.generate("Hi", max_tokens=1)
            tasks = [asyncio.create_task(client.generate("Hi", **LONG)) for _ in range(8)]
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
        async with AsyncClient(**address) as client:
            await client.generate("Hi", max_tokens=8)

    asyncio.run(main())
    engine.assert_stopped_early()
