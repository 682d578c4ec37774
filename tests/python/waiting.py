"""Requests that outlast a test, and seeing that they were stopped."""

import time

POSITIONS = 131_072
ENDLESS = {"max_new_tokens": POSITIONS - 1000, "eos_token_id": []}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def assert_idle(generator):
    """An engine with a request in flight would compute that one's tokens beside the probe's."""

    def runs_alone():
        before = generator.stats().computed_tokens
        generator.generate([[5]], max_new_tokens=20, eos_token_id=[])
        return generator.stats().computed_tokens - before == 20

    assert any(runs_alone() for _ in range(5))
