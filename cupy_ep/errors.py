"""The exceptions of cupy_ep. Wrong arguments raise TypeError or ValueError instead."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of every cupy_ep exception."""


class ConfigMismatchError(Error):
    """Ranks disagree: on their configs, or on the call that they are making."""


class RoutingError(Error):
    """A dispatch skipped an expert id or a token count that was out of range."""


class CapacityError(Error):
    """A dispatch dropped rows that did not fit in `capacity`."""


class PeerTimeoutError(Error):
    """The peers in `ranks` did not answer in time. Of a step on the host, it is not known which."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
