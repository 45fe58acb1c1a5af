"""Which ranks share a node, and who relays for whom. The twin of nodes.cuh."""

from typing import NamedTuple


class Nodes(NamedTuple):
    """Runs of `size` ranks, the last perhaps shorter."""

    num_ranks: int
    size: int

    @property
    def spans(self) -> list[range]:
        firsts = range(0, self.num_ranks, self.size)
        return [range(first, min(first + self.size, self.num_ranks)) for first in firsts]

    @property
    def has_network(self) -> bool:
        return self.size < self.num_ranks

    @property
    def most_rdma_peers(self) -> int:
        return self.num_ranks - len(self.spans[-1])

    @property
    def most_clients(self) -> int:
        """The sources on other nodes that one rank relays for."""
        *others, last = self.spans
        return len(others) * -(-self.size // len(last))

    @property
    def most_relay_links(self) -> int:
        """For each of its clients, one to each rank of its node."""
        others = len(self.spans) - 1
        return max(others * -(-self.size // len(node)) * len(node) for node in self.spans)

    def neighbours(self, rank: int) -> range:
        """With `rank` itself."""
        return self.spans[rank // self.size]

    def relay_for(self, source: int, node: range) -> int:
        return node[source % self.size % len(node)]


def largest_node_size(mapped: list[list[bool]]) -> int:
    """From which rank maps which: the longest runs in which all ranks map each other."""
    sizes = range(len(mapped), 0, -1)
    return next(size for size in sizes if first_unmapped_pair(mapped, size) is None)


def first_unmapped_pair(mapped: list[list[bool]], size: int) -> tuple[int, int] | None:
    nodes = Nodes(len(mapped), size).spans
    pairs = ((rank, peer) for node in nodes for rank in node for peer in node)
    return next(((rank, peer) for rank, peer in pairs if not mapped[rank][peer]), None)
