"""One stream must not keep the event loop to itself."""

import asyncio
from types import SimpleNamespace

from plait.serve._exchange import Exchange


def test_a_stream_that_always_has_news_lets_its_departure_be_seen():
    sent = []

    async def always_ready():
        for _ in range(100):
            yield [SimpleNamespace(tokens=[1])]

    async def send(message):
        sent.append(message)

    async def leave_at_once():
        writer = SimpleNamespace(begin=str, write=lambda piece: "a", end=str)
        stream = Exchange(None, None, b"")._stream(SimpleNamespace(stream=always_ready), writer, send)
        task = asyncio.ensure_future(stream)
        await asyncio.sleep(0)
        task.cancel()

    asyncio.run(leave_at_once())
    assert [message.get("body") for message in sent] == [None, b"a"]
