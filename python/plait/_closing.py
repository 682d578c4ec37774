"""Closing native objects that have threads of their own."""

import threading
import weakref
from collections.abc import Callable


def close_when_dropped(owner: object, close: Callable[[], None], *borrowed: object) -> None:
    """Call `close` once `owner` is gone, or at exit. What those threads have `borrowed` stays alive until then."""

    def close_before(*_: object) -> None:
        close()

    def finalize() -> None:
        # The garbage collector may run on one of the very threads that `close` waits for.
        if threading.current_thread() is threading.main_thread():
            close()
        else:
            threading.Thread(target=close_before, args=borrowed, name="plait-closing", daemon=False).start()

    weakref.finalize(owner, finalize)
