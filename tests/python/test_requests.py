"""Requests in flight: sharing a batch, streaming, and every way to cancel one."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import plait
from checkpoints import random_ids
from waiting import ENDLESS, assert_idle, wait_until

PROMPT = random_ids(9)
SHORT = {"max_new_tokens": 40, "eos_token_id": []}


def test_concurrent_calls_share_a_batch(generator):
    prompts, options = [random_ids(5, seed) for seed in range(8)], {"max_new_tokens": 1000, "eos_token_id": []}
    together = threading.Barrier(len(prompts))

    def call(prompt):
        together.wait()
        return generator.generate([prompt], **options)[0]

    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(call, prompts))
    assert generator.stats().steps < 8 * 1000 / 2
    assert results == generator.generate(prompts, **options)


def test_cancel_keeps_what_was_generated(generator):
    request, neighbour = generator.submit(PROMPT, **ENDLESS), generator.submit(PROMPT, **ENDLESS)
    streamed = []
    for chunk in request:
        streamed += chunk.tokens
        request.cancel()
    result = request.result()
    assert (result.finish_reason, result.tokens) == ("cancelled", streamed)
    assert request.done()
    assert not neighbour.done()
    assert result.tokens == generator.submit(PROMPT, max_new_tokens=len(streamed), eos_token_id=[]).result().tokens


def test_cancel_while_queued(tiny):
    generator = plait.Generator(tiny, max_batch_size=1)
    running, queued = generator.submit(PROMPT, **ENDLESS), generator.submit(PROMPT)
    queued.cancel()
    assert (queued.result().finish_reason, queued.result().tokens, running.done()) == ("cancelled", [], False)


def test_cancel_after_the_end_changes_nothing(generator):
    request = generator.submit(PROMPT, **SHORT)
    result = request.result()
    request.cancel()
    assert request.result() == result
    assert "".join(chunk.text for chunk in request) == result.text


def test_leaving_a_stream_cancels_it(generator):
    request = generator.submit(PROMPT, **ENDLESS)
    for _ in request:
        break
    assert request.result().finish_reason == "cancelled"


def test_dropping_a_request_cancels_it(generator):
    request = generator.submit(PROMPT, **ENDLESS)
    wait_until(lambda: generator.stats().steps > 0)
    del request
    assert_idle(generator)


def test_a_bad_prompt_cancels_the_rest_of_its_call(generator):
    with pytest.raises(ValueError, match="index 1") as still_referenced:
        generator.generate([PROMPT, []], **ENDLESS)
    assert_idle(generator)
    assert still_referenced.tb


def test_a_request_keeps_its_generator_alive(tiny):
    request = plait.Generator(tiny).submit(PROMPT, max_new_tokens=2000, eos_token_id=[])
    gc.collect()
    assert len(request.result().tokens) == 2000


@pytest.mark.parametrize(
    "wait",
    [
        lambda generator: generator.generate([PROMPT] * 3, **ENDLESS),
        lambda generator: generator.submit(PROMPT, **ENDLESS).result(),
        lambda generator: list(generator.map([PROMPT] * 3, **ENDLESS)),
    ],
    ids=["generate", "result", "map"],
)
def test_ctrl_c_cancels_just_that_call(generator, wait):
    neighbour = generator.submit(PROMPT, **ENDLESS)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as still_referenced:
        wait(generator)
    assert not neighbour.done()
    neighbour.cancel()
    assert_idle(generator)
    assert still_referenced.tb


def test_async_streams(generator):
    prompts = [random_ids(5, seed) for seed in range(6)]

    async def read(prompt):
        return "".join([chunk.text async for chunk in generator.submit(prompt, **SHORT)])

    async def read_all():
        return await asyncio.gather(*map(read, prompts))

    assert asyncio.run(read_all()) == [result.text for result in generator.generate(prompts, **SHORT)]


def test_an_async_wait_leaves_the_loop_free_and_a_timeout_cancels_it(tiny):
    generator = plait.Generator(tiny, max_batch_size=1)
    running, queued = generator.submit(PROMPT, **ENDLESS), generator.submit(PROMPT)

    async def read():
        async with asyncio.timeout(0.05):
            return [chunk async for chunk in queued]

    with pytest.raises(TimeoutError):
        asyncio.run(read())
    assert (queued.result().finish_reason, running.done()) == ("cancelled", False)


def test_loading_reports_progress(tiny):
    calls = []
    plait.Generator(tiny, on_progress=lambda done, total: calls.append((done, total)))
    assert calls == sorted(calls)
    assert calls[0][0] < calls[-1][0] == calls[-1][1]


def test_an_exception_from_the_progress_callback_ends_loading(tiny):
    with pytest.raises(ZeroDivisionError):
        plait.Generator(tiny, on_progress=lambda done, total: done / 0)
