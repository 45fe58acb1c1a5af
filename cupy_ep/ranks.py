"""The ranks that share a layer: a group's processes, or a LocalCluster in this one."""

from contextlib import AbstractContextManager
from typing import Any

from .buffer import Buffer
from .cluster import LocalCluster
from .errors import Error
from .plan.checks import check_type


class Ranks:
    """Their collective steps on the host, which in a single process have nobody to wait for.

    Attributes:
        endpoints, first: Those of this process, and the first of them.
        own_slots: The slots that this process serves.
    """

    def __init__(self, buffer: Buffer | LocalCluster) -> None:
        if isinstance(buffer, LocalCluster):
            self._group, self.endpoints = None, buffer._endpoints
            self.own_slots = range(buffer.buffers[0].config.num_experts)
        else:
            check_type("buffer", buffer, Buffer)
            self._group, self.endpoints = buffer._group, [buffer._endpoint]
            self.own_slots = buffer.local_experts
        self.first = self.endpoints[0]
        self.gpu, self.geometry = self.first.gpu, self.first.geometry

    def together(self, step: str, is_slow: bool = False) -> AbstractContextManager[Any]:
        """A context that all ranks enter. If it raises on one, it does on all."""
        if self._group:
            return self._group._together(step, None if is_slow else self.first.config.timeout)
        return self.gpu.current()

    def gather(self, what: str, value: Any) -> list[Any]:
        """Inside `together`: each process's value."""
        if self._group:
            return self._group._ranks.gather(f"gathering {what}", value)
        if len(self.endpoints) < self.geometry.num_ranks:
            raise Error("in a LocalCluster, only a MoE on the whole cluster can do this")
        return [value]

    def require_same(self, what: str, fields: dict[str, Any]) -> None:
        """Inside `together`: raises on all ranks if a field differs between them."""
        if self._group:
            self._group._require_same(what, fields)
