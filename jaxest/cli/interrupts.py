"""Ctrl-C and SIGTERM.

An exception could be swallowed in a compiler's callback, or tear the interpreter down while native
threads still run. So the process cleans up and leaves at once.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    earlier = [signal.signal(number, handler) for number in SIGNALS]
    try:
        yield
    finally:
        for number, own in zip(SIGNALS, earlier, strict=True):
            signal.signal(number, own)


def stopping(clean_up: Callable[[], Any] = lambda: None) -> contextlib.AbstractContextManager[None]:
    def stop(*_: Any) -> None:
        clean_up()
        os.write(2, b"jaxest: interrupted\n")
        os._exit(130)

    return _handled_by(stop)


def held() -> contextlib.AbstractContextManager[None]:
    """For a last step that must not stop halfway."""
    return _handled_by(signal.SIG_IGN)
