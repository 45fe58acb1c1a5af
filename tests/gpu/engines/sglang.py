"""SGLang's two DeepEP dispatchers. Its own code makes the buffers."""

from collections import defaultdict
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import experts, formats, sglang_stand_ins
from .batches import EXPERTS, HIDDEN, LOCAL_EXPERTS, TOP_K
from .scenarios import EAGER, EAGER_AND_CAPTURED, eagerly, in_a_graph, uneven_batches

sglang_stand_ins.install()
envs = import_module("sglang.srt.environ").envs
v1 = import_module("sglang.srt.layers.moe.token_dispatcher.deepep")
v2 = import_module("sglang.srt.layers.moe.token_dispatcher.deepep_v2")

MODEL = {
    "group": dist.group.WORLD,
    "router_topk": TOP_K,
    "num_experts": EXPERTS,
    "num_local_experts": LOCAL_EXPERTS,
    "hidden_size": HIDDEN,
    "params_dtype": torch.bfloat16,
}
DEEP_GEMM_ALIGNMENT = 128
SIDE_STREAM = torch.cuda.Stream()

# A server has one mode, and so one buffer for all its layers.
buffers_by_mode = defaultdict(dict)


def serve(mode, wire, is_prefill):
    sglang_stand_ins.resources.buffers = buffers_by_mode[mode]
    sglang_stand_ins.forward.is_prefill = is_prefill
    sglang_stand_ins.choose_scales(ue8m0=wire == "ue8m0")


def inputs_of(batch):
    """As after attention, these are temporaries that the current stream has yet to write."""
    routing = SimpleNamespace(topk_ids=batch.ids.int(), topk_weights=batch.weights.clone())
    return batch.x.clone(), routing


class Layer:
    def __init__(self, mode, wire, **options):
        serve(mode, wire, is_prefill=mode == "normal")
        self.wire = wire
        self.dispatchers = [
            v1.DeepEPDispatcher(**MODEL, deepep_mode=v1.DeepEPMode(mode), **options)
            for _ in range(2)
        ]
        quant_config = {
            "dispatcher_output_dtype": "bf16" if wire == "bf16" else "fp8",
            "input_global_scale": formats.NVFP4_GLOBAL_SCALE if wire == "nvfp4" else None,
        }
        for dispatcher in self.dispatchers:
            dispatcher.set_quant_config(quant_config)

    def run_experts(self, received):
        rows, ids, weights = received.hidden_states, received.topk_ids, received.topk_weights
        if self.wire == "nvfp4":
            rows = rows.permute(2, 0, 1)  # SGLang's GEMM takes the experts as the last axis.
        rows = formats.decode(rows, received.hidden_states_scale, self.wire)
        if received.format.is_deepep_ll():
            return v1.DeepEPLLCombineInput(experts.on_slabs(rows, received.masked_m), ids, weights)
        results = experts.on_rank_layout(rows, ids, weights)
        counts = received.num_recv_tokens_per_expert
        assert counts == experts.counts_of(ids, DEEP_GEMM_ALIGNMENT), f"wrong counts: {counts}"
        return v1.DeepEPNormalCombineInput(results, ids, weights)

    def forward(self, batch):
        dispatcher = self.dispatchers[0]
        return dispatcher.combine(self.run_experts(dispatcher.dispatch(*inputs_of(batch))))

    def overlap(self, *batches):
        """Two-batch overlap: each batch has a dispatcher, and they take turns stage by stage."""
        for dispatcher, batch in zip(self.dispatchers, batches, strict=True):
            dispatcher.dispatch_a(*inputs_of(batch))
        for dispatcher in self.dispatchers:
            dispatcher.combine_a(self.run_experts(dispatcher.dispatch_b()))
        return [dispatcher.combine_b() for dispatcher in self.dispatchers]


class SideStreamLayer(Layer):
    """Single-batch overlap: the combine is sent on another stream, beside the shared experts."""

    def forward(self, batch):
        dispatcher = self.dispatchers[0]
        results = self.run_experts(dispatcher.dispatch(*inputs_of(batch)))
        overlap = SimpleNamespace(
            num_sms=3,
            overlap=False,
            signal=None,
            stream=SIDE_STREAM,
            threshold=0,
            wait_event=torch.cuda.current_stream().record_event(),
        )
        dispatcher.set_overlap_args(overlap, {"block_m": 64, "threshold": 0})
        return dispatcher.combine(results)


class V2Layer:
    def __init__(self, phase, wire, expand=True):
        serve("v2", wire, is_prefill=phase == "prefill")
        self.wire, self.expand = wire, expand
        with envs.SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND.override(expand):
            self.dispatchers = [
                v2.DeepEPv2Dispatcher(**MODEL, use_fp8_dispatch=wire != "bf16") for _ in range(2)
            ]

    def run_experts(self, received):
        assert received.is_expanded == self.expand
        rows = formats.decode(received.hidden_states, received.hidden_states_scale, self.wire)
        weights, ends = received.topk_weights, received.psum_num_recv_tokens_per_expert
        if self.expand:
            results = experts.on_expanded_layout(rows, weights, ends, received.expert_alignment)
            return v2.DeepEPv2CombineInput(results, None)
        results = experts.on_rank_layout(rows, received.topk_ids, weights)
        counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
        expected_counts = experts.counts_of(received.topk_ids, received.expert_alignment)
        assert counts == expected_counts, f"wrong counts: {counts}"
        return v2.DeepEPv2CombineInput(results, weights)

    def forward(self, batch):
        dispatcher = self.dispatchers[0]
        return dispatcher.combine(self.run_experts(dispatcher.dispatch(*inputs_of(batch))))

    def overlap(self, *batches):
        """V2's calls have no halves, so both batches are dispatched before either is combined."""
        arrivals = [
            (dispatcher, dispatcher.dispatch(*inputs_of(batch)))
            for dispatcher, batch in zip(self.dispatchers, batches, strict=True)
        ]
        return [dispatcher.combine(self.run_experts(received)) for dispatcher, received in arrivals]


def with_prefills_between_replays(layer):
    """In the mode "auto" one buffer serves both phases, and SGLang cleans it before a decode."""
    prefills = iter(uneven_batches())
    for decoded in in_a_graph(layer):
        yield decoded
        batch = next(prefills)
        sglang_stand_ins.forward.is_prefill = True
        yield batch, layer.forward(batch)
        sglang_stand_ins.forward.is_prefill = False
        v1.DeepEPBuffer.set_dispatch_mode_as_low_latency()


def cases_of(wire):
    return [
        (partial(Layer, "normal", wire, async_finish=False), EAGER),
        (partial(Layer, "normal", wire, async_finish=True), EAGER),
        (partial(Layer, "low_latency", wire, return_recv_hook=False), EAGER_AND_CAPTURED),
        (partial(Layer, "low_latency", wire, return_recv_hook=True), EAGER_AND_CAPTURED),
        (partial(V2Layer, "decode", wire), EAGER_AND_CAPTURED),
        (partial(V2Layer, "prefill", wire), EAGER),
        (partial(V2Layer, "prefill", wire, expand=False), EAGER),
    ]


AS_SERVED = {"async_finish": True, "return_recv_hook": True}
CASES = [
    *cases_of("bf16"),
    *cases_of("fp8"),
    (partial(Layer, "auto", "fp8", **AS_SERVED), [with_prefills_between_replays]),
    (partial(SideStreamLayer, "low_latency", "fp8", **AS_SERVED), [eagerly, in_a_graph]),
    (partial(Layer, "low_latency", "nvfp4", **AS_SERVED), [eagerly]),
    # These are the defaults on Blackwell.
    (partial(Layer, "auto", "ue8m0", **AS_SERVED), [with_prefills_between_replays]),
    (partial(V2Layer, "decode", "ue8m0"), [in_a_graph]),
    (partial(V2Layer, "prefill", "ue8m0", expand=False), [eagerly]),
]


def start_afresh():
    buffers_by_mode.clear()


def shut_down():
    """SGLang destroys no buffer, and leaves them to the end of the process."""
