"""Spreads the experts of a Hugging Face transformers model over the ranks of a group."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from . import Buffer, Config, ConfigMismatchError, Error, Group
from .torch import combine, dispatch

__all__ = ["shard"]

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def shard(model: Any, group: Group, *, max_tokens: int, **options: Any) -> Any:
    """Leaves each rank its own experts of `model`, and returns it. Collective.

    All ranks must then make the same forward passes, backward passes and calls of `generate`, each
    on its own sequences. The `options` are those of Config, such as `timeout`.
    """
    if not isinstance(group, Group):
        raise TypeError(f"group must come from init or spawn, got {type(group).__name__}")
    try:
        modules = _experts_in(model)
        fewest = min(module.num_experts for module in modules.values())
        Config(fewest, 1, 8, max_tokens, dtype="float32", **options).buffer_bytes(group.size)
    except (TypeError, ValueError) as error:
        group.all_gather(repr(error).encode())  # So that no peer is left waiting.
        raise
    counts = [module.num_experts for module in modules.values()]
    views = [one.decode() for one in group.all_gather(f"{counts} experts".encode())]
    if len({*views}) > 1:
        raise ConfigMismatchError(f"all ranks must shard the same model, but they have {views}")

    layers = _Layers(group, max_tokens, options)
    for module in modules.values():
        module.forward = functools.partial(layers.forward, layers.add(module))
    for owner in (one for one in model.modules() if hasattr(one, "generate")):
        wrapper = functools.partial(layers.generate, owner.generate)
        owner.generate = functools.update_wrapper(wrapper, owner.generate)
        owner.save_pretrained = _refuse_to_save
    # DistributedDataParallel would give every rank the first one's experts.
    own = [f"{path}.{name}" for path, module in modules.items() for name in _own_tensors(module)]
    model._ddp_params_and_buffers_to_ignore = [
        *getattr(model, "_ddp_params_and_buffers_to_ignore", ()),
        *own,
        *(f"_orig_mod.{name}" for name in own),  # As torch.compile(model) names them.
    ]
    return model


def _experts_in(model: Any) -> dict[str, Any]:
    """By their paths, the modules that are called with tokens, expert ids and weights."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a PyTorch module, got {type(model).__name__}")
    found = {
        path: module
        for path, module in model.named_modules()
        if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
        and hasattr(module, "num_experts")
        and len(inspect.signature(type(module).forward).parameters) == 4
    }
    if not found:
        raise ValueError(
            f"model must have experts with transformers' common interface, but "
            f"{type(model).__name__} has none: cupy_ep.torch serves experts of any other form"
        )
    for module in found.values():
        if isinstance(getattr(getattr(module.forward, "func", None), "__self__", None), _Layers):
            raise ValueError("model must be whole, got one that is already sharded")
    return found


def _refuse_to_save(*args: Any, **options: Any) -> NoReturn:
    raise Error("a sharded model has only this rank's experts: save each rank's state_dict()")


def _own_tensors(module: Any) -> dict[str, Any]:
    return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))


class _Layer:
    """One rank's experts of one module, which goes on computing them in its own way."""

    def __init__(self, module: Any, group: Group) -> None:
        self.module, self.num_experts, self._forward = module, module.num_experts, module.forward
        # As a buffer places its experts: the first ranks hold one more.
        own = torch.arange(self.num_experts).tensor_split(group.size)[group.rank]
        for tensor in _own_tensors(module).values():
            if tensor.shape[:1] == (self.num_experts,):
                # In place, since an optimizer may already know it.
                tensor.data, tensor.grad = tensor.data[own], None
        module.num_experts = len(own)
        # To decode, generate() changes the model's config to one that copies an expert for each
        # row. Here the rows may be a peer's whole prompt.
        if hasattr(module, "config"):
            module.config = copy.copy(module.config)

    def require_own_experts(self) -> None:
        """They are lost if a DistributedDataParallel was not told to leave them alone."""
        wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
        if wrapper and any(one is self.module.down_proj for one in wrapper._module_parameters):
            raise Error(
                "DistributedDataParallel has replaced this rank's experts with the first rank's: "
                "give shard the very module that it wraps"
            )

    def run(self, buffer: Buffer, x: Any, topk_idx: Any, topk_weights: Any) -> Any:
        got = dispatch(buffer, x, topk_idx, topk_weights, sync=True)
        if rows := len(got.x):
            ids = torch.repeat_interleave(got.counts.long(), output_size=rows)[:, None]
            y = self._forward(got.x, ids, topk_weights.new_ones(rows, 1))
        else:
            # This rank has to make the same backward pass as those that had rows.
            y = got.x + sum(one.flatten()[:0].float().sum() for one in self.module.parameters())
        return combine(buffer, y.to(x.dtype), got)


class _Request(NamedTuple):
    """What a rank needs next. It has all that a rank with no tokens must know to serve."""

    layer: int
    top_k: int
    hidden: int
    dtype: int  # Its place in _DTYPES.


_FINISHED = _Request(-1, 0, 0, 0)
_VOTE_WIDTH = 8  # The narrowest row.


class _Layers:
    """Before each layer the ranks vote, so that none takes another layer's rows for its own."""

    def __init__(self, group: Group, max_tokens: int, options: dict[str, Any]) -> None:
        self._group, self._max_tokens, self._options = group, max_tokens, options
        self._layers: list[_Layer] = []
        self._buffers: dict[Config, Buffer] = {}
        self._is_generating = self._is_in_layer = False
        size, timeout = group.size, options.get("timeout", Config.timeout)
        votes = Config(size, 1, _VOTE_WIDTH, size, dtype="float32", timeout=timeout)
        self._votes = Buffer(group, votes)

    def add(self, module: Any) -> int:
        self._layers.append(_Layer(module, self._group))
        return len(self._layers) - 1

    @torch.compiler.disable(reason="a sharded model's experts wait for the GPU")  # type: ignore[untyped-decorator]
    def forward(self, layer: int, x: Any, topk_idx: Any, topk_weights: Any) -> Any:
        if len(x) > self._max_tokens:
            raise ValueError(
                f"a batch must have at most max_tokens ({self._max_tokens}) tokens, got {len(x)}"
            )
        if x.dtype not in _DTYPES:
            raise TypeError(f"the model's dtype must be one of {_DTYPES}, got {x.dtype}")
        self._layers[layer].require_own_experts()
        own = _Request(layer, topk_idx.shape[-1], x.shape[-1], _DTYPES.index(x.dtype))
        self._serve_until(own)
        return self._run(own, x, topk_idx, topk_weights)

    def generate(self, generate: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._is_generating:  # The model is its own assistant.
            return generate(*args, **options)
        self._is_generating, can_serve = True, True
        try:
            return generate(*args, **options)
        except (Error, KeyboardInterrupt, SystemExit):
            can_serve = False
            raise
        finally:
            try:
                if can_serve and not self._is_in_layer:
                    self._serve_until(_FINISHED)
            finally:
                self._is_generating = False

    def _run(self, request: _Request, *inputs: Any) -> Any:
        """If it fails, the peers are in the midst of this layer, and so cannot vote."""
        self._is_in_layer = True
        out = self._layers[request.layer].run(self._buffer_for(request), *inputs)
        self._is_in_layer = False
        return out

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _serve_until(self, own: _Request) -> None:
        """Serves the layers that peers need first."""
        while (chosen := self._vote(own)) != own:
            like, dtype = self._layers[chosen.layer].module.down_proj, _DTYPES[chosen.dtype]
            x = like.new_empty(0, chosen.hidden, dtype=dtype)
            ids = like.new_empty(0, chosen.top_k, dtype=torch.int64)
            self._run(chosen, x, ids, ids.to(dtype))

    def _vote(self, own: _Request) -> _Request:
        """The least request of all ranks; _FINISHED if all have."""
        size, device = self._group.size, self._layers[0].module.down_proj.device
        vote = [self._is_generating, *own]
        rows = torch.tensor([vote + [0] * (_VOTE_WIDTH - len(vote))] * size, dtype=torch.float32)
        ranks = torch.arange(size, device=device)[:, None]
        got = dispatch(self._votes, rows.to(device), ranks, layout="rank", sync=True)
        votes = [[*map(int, row[: len(vote)])] for row in got.x.tolist()]
        requests = [_Request(*request) for _, *request in votes]
        if len({*requests}) > 1 and not all(is_generating for is_generating, *_ in votes):
            raise Error(
                "all ranks must pass through the same layers, unless all are in generate(), but "
                f"they are at {requests}"
            )
        return min({*requests} - {_FINISHED}, default=_FINISHED)

    def _buffer_for(self, request: _Request) -> Buffer:
        shape = self._layers[request.layer].num_experts, request.top_k, request.hidden
        config = Config(*shape, self._max_tokens, dtype=_DTYPES[request.dtype], **self._options)
        if config not in self._buffers:
            self._buffers[config] = Buffer(self._group, config)
        return self._buffers[config]

    def __reduce__(self) -> NoReturn:
        raise Error("a sharded model cannot be copied or pickled: use its state_dict()")
