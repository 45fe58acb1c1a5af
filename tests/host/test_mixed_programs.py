"""Random programs that mix frameworks, streams, threads, captures and dropped arrays.

They rely on the stream rule alone: nothing waits for the GPU but a read of a result.
"""

import contextlib
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep.calls.call import Call
from cupy_ep.plan.kernels import Launch
from cupy_ep.runtime import streams
from cupy_ep.runtime.devices import Gpu
from cupy_ep.runtime.libraries import cupy
from cupy_ep.runtime.timeline import NO_ALLOCATIONS, Timeline
from tests import compare
from tests.simulator.cuda import simulated_cuda
from tests.simulator.cuda import torch as simulated_torch

from .places import Recording, in_a_new_thread, occupy_torch, settled, to_torch, tokens
from .support import occupy, small_config, to_gpu


@dataclass(eq=False)
class Value:
    """An array on the GPU, and what it holds at this point of the program."""

    array: Any
    expected: np.ndarray


class Program:
    """Its layer turns tokens into their negatives."""

    def __init__(self, seed, torch):
        self.random, self.torch = random.Random(seed), torch
        self.buffers = [ep.LocalCluster(small_config(timeout=5), 1).buffers[0] for _ in range(2)]
        self.cupy_streams = [cupy.cuda.Stream(non_blocking=number > 0) for number in range(3)]
        self.torch_streams = [torch.cuda.Stream() for _ in range(2)]
        self.ids = self._in_both(np.array([[1, 6]] * 8))
        self.weights = self._in_both(np.array([[-2, 1]] * 8, "float32"))
        self.sources = [(self._in_both(tokens(n)), tokens(n)) for n in range(6)]
        self.values, self.replays = [], []
        self.produce()

    def _in_both(self, values):
        return to_gpu(values), to_torch(self.torch, to_gpu(values))

    def run(self, steps):
        kinds = [self.produce, self.chain, self.overwrite, self.drop, self.read]
        kinds += [self.capture, self.replay]
        for step in self.random.choices(kinds, [4, 4, 2, 3, 2, 1, 3], k=steps):
            if self._chance(0.2):
                in_a_new_thread(self._somewhere, step)
            else:
                self._somewhere(step)
        for value in self.values:
            compare.same_bits(settled(value.array), value.expected)
        for buffer in self.buffers:
            buffer.check()

    def _chance(self, probability):
        return self.random.random() < probability

    def _somewhere(self, step):
        with contextlib.ExitStack() as stack:
            if self._chance(0.6):
                stack.enter_context(self.random.choice(self.cupy_streams))
            if self._chance(0.5):
                stack.enter_context(self.torch.cuda.stream(self.random.choice(self.torch_streams)))
            if self._chance(0.3):
                occupy(2) if self._chance(0.5) else occupy_torch(self.torch, 2)
            step()

    def _layer(self, x, out=None, buffer=None, may_name_streams=True):
        buffer, pick = buffer or self.random.choice(self.buffers), self.random.choice

        def call(name, *arguments, **options):
            if may_name_streams and self._chance(0.25):
                options["stream"] = pick(self.cupy_streams + self.torch_streams)
            if self._chance(0.3):
                return getattr(buffer, f"start_{name}")(*arguments, **options).wait()
            return getattr(buffer, name)(*arguments, **options)

        got = call("dispatch", x, pick(self.ids), pick(self.weights))
        return call("combine", got.x, got.handle, out=out)

    def _empty(self):
        like = self.sources[0][0]
        makers = (lambda: cupy.empty_like(like[0])), (lambda: self.torch.empty_like(like[1]))
        return self.random.choice(makers)() if self._chance(0.5) else None

    def produce(self):
        """From an array that its framework has yet to write, and that is dropped at once."""
        (array, tensor), expected = self.random.choice(self.sources)
        out = self._layer(array.copy() if self._chance(0.5) else tensor.clone(), self._empty())
        self.values.append(Value(out, -expected))

    def chain(self):
        value = self.random.choice(self.values)
        self.values.append(Value(self._layer(value.array, self._empty()), -value.expected))

    def overwrite(self):
        source, target = self.random.choices(self.values, k=2)
        self._layer(source.array, target.array)
        target.expected = -source.expected

    def drop(self):
        if len(self.values) > 1:
            self.values.remove(self.random.choice(self.values))

    def read(self):
        value = self.random.choice(self.values)
        out = self._layer(value.array)
        if self._chance(0.5):
            compare.same_bits(out.get(), -value.expected)
        else:
            compare.same_bits(
                cupy.from_dlpack(self.torch.from_dlpack(out).clone()).get(), -value.expected
            )

    def capture(self):
        capturer, source = self.random.choice(["cupy_ep", "torch"]), self.random.choice(self.values)
        buffer, out = self.random.choice(self.buffers), source.array
        with Recording(capturer, self.torch) as replay:
            for _ in range(3):
                out = self._layer(out, buffer=buffer, may_name_streams=False)
        self.replays.append((capturer, replay, buffer, source, out))

    def replay(self):
        if not self.replays:
            self.capture()
        capturer, replay, buffer, source, out = self.random.choice(self.replays)
        options = {}
        if capturer == "torch":
            # Its replay is not seen, so calls on its stream and memory go before and after it.
            options = {"stream": self.torch.cuda.current_stream()}
            buffer.dispatch(source.array, self.ids[0], **options)
        replay()
        got = buffer.dispatch(out, self.ids[0], self.weights[0], **options)
        if capturer == "torch":
            buffer.dispatch(source.array, self.ids[0], **options)
        self.values.append(Value(buffer.combine(got.x, got.handle), source.expected))


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_is_ordered(seed, torch):
    Program(seed, torch).run(steps=60)


def send_nothing(patch):
    make = Gpu.launcher

    def launcher(gpu, launch, names):
        is_send = launch.kernel.name == "combine" and launch.kernel.constants["kSenders"]
        return (lambda addresses: lambda *where: None) if is_send else make(gpu, launch, names)

    patch.setattr(Gpu, "launcher", launcher)


def keep_the_first_addresses(patch):
    make = Launch.binder

    def binder(*arguments):
        bind, first = make(*arguments), {}
        return lambda addresses: bind(first.setdefault("addresses", addresses))

    patch.setattr(Launch, "binder", binder)


def leaving_out(owner, name):
    return lambda patch: patch.setattr(owner, name, lambda *arguments: None)


FAULTS = {
    "nothing sent": send_nothing,
    "a stale address": keep_the_first_addresses,
    "no wait for an earlier call": leaving_out(Timeline, "order"),
    "no wait for a framework's stream": leaving_out(streams, "follow"),
    "no array held": lambda patch: patch.setattr(
        Call, "held", lambda call, work: (None, NO_ALLOCATIONS)
    ),
}


def run_simulated(plant):
    for seed in range(4):
        with simulated_cuda(seed), pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "torch", simulated_torch)
            plant(patch)
            Program(seed, simulated_torch).run(steps=60)


@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore:no check")
def test_planted_faults_are_caught():
    run_simulated(lambda patch: None)
    for name, plant in FAULTS.items():
        with pytest.raises((AssertionError, ep.Error)):
            run_simulated(plant)
            print(f"not caught: {name}")
