"""The launches between a call's send and its receive. A close-knit buffer has none."""

from typing import Any, NamedTuple

from . import constants
from .constants import WAYS
from .formats import Payload
from .kernels import Kernel, Launch, Phase
from .sizes import Geometry, ceil_div
from .structs import Address
from .tuning import Tuning


class Crossing(NamedTuple):
    """One call, as its launches over the network need it."""

    phase: str
    way: str
    signature: dict[str, Address]  # See Signature in call.cuh.
    routing: Address


class Network:
    def __init__(
        self, geometry: Geometry, tuning: Tuning, endpoint: dict[str, Any], sms: int, nvshmem: bool
    ) -> None:
        """Without `nvshmem` a put is a copy, which needs all buffers to be mapped here."""
        self._geometry, self._tuning, self._endpoint, self._sms = geometry, tuning, endpoint, sms
        self._ship, self._collect = (
            constants.network_kernel(name, geometry.nodes, nvshmem) for name in ("ship", "collect")
        )
        self._wave_tokens = tuning.wave_tokens_of(geometry)

    def waves_for(self, tokens: int) -> int:
        return max(1, ceil_div(tokens, self._wave_tokens))

    def ship_tokens(self, crossing: Crossing, payload: Payload, is_last_wave: bool) -> Phase:
        """Follows each wave of a dispatch's send."""
        wave_bytes = self._wave_tokens * payload.slot(self._geometry).nbytes
        return self._ships(crossing, is_last_wave, wave_bytes)

    def ship_replies(self, crossing: Crossing) -> Phase:
        """Follows a combine's send."""
        return self._ships(crossing, True) if crossing.way == "to_peers" else []

    def await_tokens(self, crossing: Crossing, payload: Payload) -> list[Phase]:
        """Goes before a dispatch's receive."""
        if crossing.way == "to_peers":
            return self._collect_all(crossing)
        relay = constants.dispatch_relay(self._geometry, self._tuning, payload)
        phases = []
        for wave, is_last in self._relay_waves():
            step: dict[str, Any] = {"wave": wave, "is_last_wave": is_last}
            phases.append(
                [
                    self._collects(crossing, **step),
                    self._relays(relay, crossing, signature=crossing.signature, **step),
                ]
            )
        return phases

    def await_replies(self, crossing: Crossing) -> list[Phase]:
        """Goes before a combine's receive."""
        if crossing.way == "to_peers":
            return self._collect_all(crossing)
        relay, sums = constants.combine_relay(self._geometry, self._tuning), []
        for wave, is_last in self._relay_waves():
            summing = self._relays(relay, crossing, signature=crossing.signature["kind"], wave=wave)
            sums += [summing, *self._ships(crossing, is_last)]
        return [sums, *self._collect_all(crossing)]

    def quiet(self) -> Phase:
        """Follows a receive, or takes the place of one that will never run."""
        return [constants.QUIET.launch(1, unused=0)] if self._ship.links_nvshmem else []

    def _relay_waves(self) -> list[tuple[int, bool]]:
        # Only the GPU knows how many tokens the other ranks have.
        waves = self.waves_for(self._geometry.max_tokens)
        return [(wave, wave == waves - 1) for wave in range(waves)]

    def _relays(self, kernel: Kernel, crossing: Crossing, **step: Any) -> Launch:
        slots = self._geometry.nodes.most_clients * self._wave_tokens
        return kernel.launch(
            min(slots, self._sms),
            self=self._endpoint,
            routing={"base": crossing.routing},
            **step,
        )

    def _ships(self, crossing: Crossing, is_last_wave: bool, wave_bytes: int = 0) -> Phase:
        if not self._geometry.nodes.has_network:
            return []
        launch = self._ship.launch(
            min(ceil_div(32 * self._geometry.num_ranks, self._ship.threads), self._sms),
            **self._common(crossing),
            header_bytes=self._geometry.header_bytes,
            wave_bytes=wave_bytes,
            is_last_wave=is_last_wave,
        )
        return [launch]

    def _collect_all(self, crossing: Crossing) -> list[Phase]:
        if self._geometry.is_close_knit:
            return []
        return [[self._collects(crossing, wave=0, is_last_wave=True)]]

    def _collects(self, crossing: Crossing, **step: Any) -> Launch:
        phase = constants.PHASES.index(crossing.phase)
        return self._collect.launch(1, **self._common(crossing), phase=phase, **step)

    def _common(self, crossing: Crossing) -> dict[str, Any]:
        return {
            "self": self._endpoint,
            "signature": crossing.signature,
            "way": WAYS.index(crossing.way),
        }
