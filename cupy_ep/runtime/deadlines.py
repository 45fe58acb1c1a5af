"""Bounds a call that waits for other ranks and that nothing can interrupt."""

import threading
from collections.abc import Callable


def attempt(step: Callable[[], object], seconds: float) -> str | None:
    """What went wrong, if anything. A step that is late is left to run on a thread of its own."""
    outcome: list[str | None] = [f"no answer within {seconds:g} s"]

    def run() -> None:
        try:
            step()
            outcome.append(None)
        except Exception as error:
            outcome.append(str(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
    return outcome[-1]
