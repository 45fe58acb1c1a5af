"""vLLM's three DeepEP back ends. Its own code makes the buffers and orders the calls."""

import functools
import queue
import threading
from importlib import import_module
from types import SimpleNamespace

import torch
import torch.distributed as dist

from . import experts, formats, vllm_stand_ins
from .batches import EXPERTS, FIRST_EXPERT, HIDDEN, LOCAL_EXPERTS, MOST_TOKENS, RANKS, TOP_K
from .scenarios import EAGER, EAGER_AND_CAPTURED, eagerly, in_a_graph

vllm_stand_ins.install()
all2all = import_module("vllm.distributed.device_communicators.all2all")
all2all_utils = import_module("vllm.model_executor.layers.fused_moe.all2all_utils")
modular_kernel = import_module("vllm.model_executor.layers.fused_moe.modular_kernel")
reductions = import_module("vllm.model_executor.layers.fused_moe.topk_weight_and_reduce")
ubatching = import_module("vllm.v1.worker.ubatching")

MANAGERS = {
    "ht": all2all.DeepEPHTAll2AllManager,
    "ll": all2all.DeepEPLLAll2AllManager,
    "v2": all2all.DeepEPV2All2AllManager,
}
COMM_STREAM = torch.cuda.Stream()

# A manager holds its buffers weakly, and counts on the model's layers to keep them.
layers = []


@functools.cache
def manager_of(back_end):
    return MANAGERS[back_end](dist.group.WORLD)


def moe_config(back_end):
    parallel = SimpleNamespace(
        dp_size=RANKS,
        sp_size=1,
        use_all2all_kernels=True,
        use_ep=True,
        use_passthrough_all2all=False,
    )
    return SimpleNamespace(
        dp_size=RANKS,
        experts_per_token=TOP_K,
        hidden_dim=HIDDEN,
        max_num_tokens=MOST_TOKENS,
        moe_parallel_config=parallel,
        num_experts=EXPERTS,
        num_local_experts=LOCAL_EXPERTS,
        **{f"use_deepep_{name}_kernels": name == back_end for name in MANAGERS},
    )


def quant_config(wire):
    is_fp8 = wire == "fp8"
    return SimpleNamespace(
        # vLLM repeats the one global scale for each expert.
        a1_gscale=formats.NVFP4_GLOBAL_SCALE.repeat(LOCAL_EXPERTS) if wire == "nvfp4" else None,
        a1_scale=None,
        a2_scale=None,
        act_scale_is_tensor_wide=lambda scale: False,
        block_shape=[formats.FP8_BLOCK] * 2 if is_fp8 else None,
        is_block_quantized=is_fp8,
        is_scale_swizzled=True,
        mx_alignment=0,
        per_act_token_quant=False,
        quant_dtype={"bf16": None, "fp8": formats.FP8, "nvfp4": "nvfp4"}[wire],
    )


class Layer(modular_kernel.FusedMoEKernelModularImpl):
    """vLLM's MoE kernel, with the test's experts between its prepare and its finalize."""

    def __init__(self, back_end, wire):
        self.back_end, self.wire, self.manager = back_end, wire, manager_of(back_end)
        moe, quant = moe_config(back_end), quant_config(wire)
        # Only the low-latency combine applies the weights.
        reduction = (
            reductions.TopKWeightAndReduceDelegate
            if back_end == "ll"
            else reductions.TopKWeightAndReduceNoOP
        )
        super().__init__(
            all2all_utils.maybe_make_prepare_finalize(moe, quant, all2all_manager=self.manager),
            SimpleNamespace(
                expects_unquantized_inputs=False,
                finalize_weight_and_reduce_impl=reduction,
                moe_config=moe,
                output_hidden_dim=lambda hidden: hidden,
                quant_config=quant,
                router_weight_application=lambda: None,
            ),
        )
        layers.append(self)

    def _fused_experts(self, a1q, a1q_scale, topk_ids, topk_weights, expert_tokens_meta, **unused):
        rows = formats.decode(a1q, a1q_scale, self.wire)
        if self.back_end == "ll":
            return experts.on_slabs(rows, expert_tokens_meta.expert_num_tokens)
        local_ids = topk_ids - FIRST_EXPERT
        results = experts.on_rank_layout(rows, local_ids, topk_weights)
        if self.back_end == "ht":
            counts = expert_tokens_meta.expert_num_tokens_cpu.tolist()
            assert counts == experts.counts_of(local_ids), f"wrong counts: {counts}"
        return results

    def forward(self, batch):
        vllm_stand_ins.set_forward_context(batch)
        no_weights = torch.empty(LOCAL_EXPERTS, 0)
        # As after attention, the input is a temporary that the current stream has yet to write.
        x = batch.x.clone()
        return self.apply(
            x, no_weights, no_weights, batch.ids, batch.weights, global_num_experts=EXPERTS
        )

    def overlap(self, *batches):
        """Dual-batch overlap: a thread for each batch, and vLLM's code has them take turns."""
        all_ready = threading.Barrier(len(batches) + 1)
        contexts = ubatching.make_ubatch_contexts(
            len(batches), torch.cuda.current_stream(), COMM_STREAM, batches, all_ready
        )
        device, outcomes = torch.cuda.current_device(), queue.SimpleQueue()

        def run(context, batch):
            try:
                torch.cuda.set_device(device)
                with context:
                    sums = self.forward(batch)
                outcomes.put({batch: sums})
            except Exception as error:
                outcomes.put(error)

        self.manager.set_num_sms(8)
        for pair in zip(contexts, batches, strict=True):
            # A thread whose partner has failed waits for its turn for ever.
            threading.Thread(target=run, args=pair, daemon=True).start()
        all_ready.wait()
        contexts[0].cpu_wait_event.set()
        sums_of = {}
        for _ in batches:
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            sums_of |= outcome
        self.manager.set_num_sms(20)
        return [sums_of[batch] for batch in batches]


CASES = [
    *(
        (functools.partial(Layer, back_end, wire), scenarios)
        for back_end, scenarios in [
            ("ht", EAGER),
            ("ll", EAGER_AND_CAPTURED),
            ("v2", EAGER_AND_CAPTURED),
        ]
        for wire in ("bf16", "fp8")
    ),
    (functools.partial(Layer, "ll", "nvfp4"), (eagerly, in_a_graph)),
]


def start_afresh():
    manager_of.cache_clear()
    ubatching._THREAD_ID_TO_CONTEXT.clear()


def shut_down():
    for back_end in MANAGERS:
        manager_of(back_end).destroy()
