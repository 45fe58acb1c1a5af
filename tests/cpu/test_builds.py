"""NVRTC builds, which need no GPU, and the cache that keeps them."""

import dataclasses
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import cupy_ep as ep
from cupy_ep.cli.bench.cases import CASES, DeepEp, Exchange, Layer, Layout
from cupy_ep.config import geometry_of
from cupy_ep.deep_ep.sizing import ArenaSpec
from cupy_ep.plan import kernels
from cupy_ep.plan.builds import (
    COPY_BYTES,
    GATHER_ITEMS,
    JUNCTION,
    QUIET,
    TAKE_WAITS,
    Builds,
    InPlace,
    Replies,
)
from cupy_ep.plan.experts import cast_kernel
from cupy_ep.plan.formats import ArraySpec, Payload
from cupy_ep.plan.gemm import Gemm, Hardware, gemm_kernel
from cupy_ep.plan.layout import LayoutShape, layout_kernels
from cupy_ep.plan.plans import Description
from cupy_ep.plan.replicas import ASSIGN_SLOTS
from cupy_ep.plan.router import Rule, plan_route
from cupy_ep.plan.rows import row_kernel
from cupy_ep.plan.sizes import FP8
from cupy_ep.plan.steps import COMMON_STEPS
from cupy_ep.plan.tuning import Tuning
from cupy_ep.runtime import compiler, linker
from tests.conftest import needs_nvrtc

pytestmark = needs_nvrtc

# What a block may have, in KiB.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def exchange_kernels(case, architecture, nvshmem=False):
    """Its dispatch and its combine, whole and in halves."""
    geometry = geometry_of(case.config, case.ranks)
    builds = Builds(geometry, Tuning.for_architecture(architecture), nvshmem)
    given = ArraySpec((1, case.hidden), FP8), ArraySpec((1, geometry.scales_per_row), "float32")
    arrays = given if case.payload == "given" else (None, None)
    payload = Payload.choose(geometry, *arrays, case.quantize, "float32")
    replies = Replies(case.layout != "rank")
    for step in COMMON_STEPS:
        yield builds.dispatch(step, payload, InPlace(case.direct, case.direct))
        yield builds.combine(step, replies)
        if case.direct:
            yield builds.combine_direct(step)
    yield from map(builds.numbering, ("count_runs", "number_tokens"))
    if case.layout == "expert":
        yield builds.combine(COMMON_STEPS[-1], replies._replace(has_row_weights=True))
    yield builds.combine(COMMON_STEPS[-1], Replies(True, are_fp8=True))
    yield builds.combine_weights()
    for name in ("weigh_gradients", "widen_rows"):
        yield row_kernel(name, geometry.dtype, case.hidden)


def layer_kernels(case, architecture):
    """With the casts that `swiglu` may add, and without the exchange."""
    hardware, hidden = Hardware.of(architecture, 132), case.hidden
    if case.is_router:
        rule = Rule(case.top_k, "sigmoid", case.groups, max(1, case.groups // 2), True, 1.0)
        x, weight = (Description((n, hidden), "bfloat16", 2) for n in (case.tokens, case.experts))
        matrices = weight, Description(weight.shape, "float32", 4)
        plans = [plan_route({"x": x, "weight": one}, hardware, rule) for one in matrices]
        return [launch.kernel for plan in plans for launch in plan.launches]
    gemms = (
        Gemm("bfloat16", hidden, case.intermediate, case.is_fp8, is_gated=True, gathers=True),
        Gemm("bfloat16", hidden, case.intermediate, case.is_fp8, is_gated=True),
        Gemm("bfloat16", case.intermediate, hidden, case.is_fp8, follows_gemm=True),
    )
    gemms = [one._replace(has_tall_groups=case.tokens > 128) for one in gemms]
    cast = cast_kernel("bfloat16", hidden, case.is_fp8)
    return [
        cast,
        ASSIGN_SLOTS,
        *(gemm_kernel(one, hardware.shared_bytes, hardware.has_wgmma) for one in gemms),
    ]


def arena_kernels(case, architecture):
    """Those of DeepEP's low-latency calls, with masks and without."""
    for masks in (False, True):
        spec = ArenaSpec.of(case.ranks, case.ranks, masks=masks)
        config = dataclasses.replace(
            case.config,
            top_k=16,
            max_tokens=1 << 18,
            reduction="exact",
            on_timeout=spec.config.on_timeout,
        )
        geometry = geometry_of(config, case.ranks, spec.layout(1 << 28))
        builds = Builds(geometry, Tuning.for_architecture(architecture), False)
        for step in COMMON_STEPS:
            yield builds.dispatch(
                step, Payload.choose(geometry, None, None, "fp8", "float32"), InPlace()
            )
            yield builds.combine(step, Replies(False, True))
    yield from layout_kernels(LayoutShape(case.ranks, case.experts, 16, case.ranks, True))
    yield from (builds.plain("edit_masks"), builds.plain("choose_ranks"), TAKE_WAITS, GATHER_ITEMS)


def kernels_of(case, architecture):
    if isinstance(case, DeepEp):
        return [*arena_kernels(case.exchange, architecture)]
    case = getattr(case, "layer", case)
    if isinstance(case, Layer):
        return layer_kernels(case, architecture)
    is_layout, case = isinstance(case, Layout), getattr(case, "exchange", case)
    if is_layout:
        return [*layout_kernels(LayoutShape(case.ranks, case.experts, case.top_k, case.ranks))]
    quiet = dataclasses.replace(QUIET, links_nvshmem=False)
    return [*exchange_kernels(case, architecture), JUNCTION, COPY_BYTES, quiet]


def build_all(cases, architecture):
    """Each kernel of the cases, with the compiler's report."""
    every = [kernel for case in cases for kernel in kernels_of(case, architecture)]
    distinct = {compiler.cache_key(kernel, architecture): kernel for kernel in every}.values()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda k: (k, compiler.build(k, architecture).log), distinct))


def assert_shared_memory_fits(built, architecture):
    for kernel, log in built:
        static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert static + kernel.shared_bytes <= SHARED_MEMORY[architecture] * 1024, kernel.name


@pytest.mark.parametrize("architecture", [80, 89, 90, 100, 120])
def test_every_kernel_builds_without_a_warning(architecture):
    names = "decode-direct", "nodes-2x4-prefill-forward", "layout", "experts", "qwen-128"
    names += "mirrored-mxfp8", "nodes-2x4-narrow", "deep-ep"
    cases = [CASES[name] for name in (*names, "router-deepseek-128", "router-qwen-4096")]
    built = build_all(cases, architecture)
    assert {kernel.name for kernel, _ in built} == set(kernels.kernel_files())
    assert [log for _, log in built if "warning" in log] == []
    assert_shared_memory_fits(built, architecture)


def test_includes_run_one_way():
    order = ["arch", "core", "format", "protocol", "stages", "entry"]
    for name, text in kernels.read_sources().items():
        allowed = order[: order.index(name.partition("/")[0]) + 1]
        assert set(re.findall(r'#include "(\w+)/', text)) <= set(allowed), name


def test_nothing_spills_or_is_serialized_on_sm_90_at_the_benchmarks_shapes():
    cases = [
        case
        for name, case in CASES.items()
        if not name.startswith(("length", "nodes", "tokens", "host"))
    ]
    cases += [CASES["nodes-8x1"], CASES["nodes-2x4-prefill-forward"]]
    for kernel, log in build_all(cases, 90):
        assert " 0 bytes stack frame, 0 bytes spill stores" in log, f"{kernel.name}: {log}"
        assert "Potential Performance Loss" not in log, f"{kernel.name}: {log}"


LIMITS = {"max_tokens": 1 << 18, "hidden": 32768, "experts": 4096, "top_k": 32, "ranks": 256}


@pytest.mark.parametrize("architecture", [86, 90])
def test_the_largest_config_fits_in_shared_memory(architecture):
    one_node = Exchange(payload="given", direct=True, **LIMITS)
    nodes = Exchange(payload="given", ranks_per_node=2, **LIMITS)
    assert_shared_memory_fits(build_all([one_node, nodes], architecture), architecture)


@pytest.mark.parametrize(
    "case, architecture",
    [
        (Exchange(8, 8, experts=2040, top_k=32, hidden=64, direct=True), 90),
        (Exchange(256, 256, ranks=1, experts=4096, top_k=32, hidden=1024, direct=True), 86),
        (Exchange(experts=1792, top_k=28, ranks=256), 120),
        (Exchange(64, 64, experts=1024, top_k=32, ranks=256), 89),
    ],
)
def test_configs_with_large_tallies_build(case, architecture):
    assert_shared_memory_fits(build_all([case], architecture), architecture)


@pytest.mark.parametrize("number, architecture", [(0, 103), (0, 86), (1, 121), (-3, 90)])
def test_the_network_kernels_link_with_nvshmem(number, architecture):
    case = Exchange(4096, 4096, ranks=64, ranks_per_node=8)
    kernel = [*exchange_kernels(case, architecture, nvshmem=True)][number]
    if architecture >= 100 and linker.nvjitlink.version()[0] == 12:
        with pytest.raises(ep.Error, match=r"too many registers .* use \[cu13\]"):
            compiler.build(kernel, architecture)
        return
    # The variable through which the host library reaches a module.
    assert b"nvshmemi_device_state_d" in compiler.build(kernel, architecture).cubin


def test_a_failed_link_shows_the_linkers_words(monkeypatch):
    edit_source(
        monkeypatch,
        "entry/clear_counts.cu",
        "__device__ void gone();\n__global__ void f() { gone(); }",
    )
    with pytest.raises(ep.Error, match=r"(?s)cannot link clear_counts with NVSHMEM.*gone"):
        compiler.build(kernels.Kernel("clear_counts", {"kThreads": 32}, links_nvshmem=True), 90)


@pytest.mark.parametrize("is_whole", [True, False])
def test_the_headers_are_those_of_the_loaded_nvshmem(is_whole, tmp_path, monkeypatch):
    installed = linker.loaded_version()
    monkeypatch.setattr(linker, "loaded_version", lambda: "3.1.4")
    monkeypatch.setattr(linker, "_host_library", lambda: tmp_path / "lib/libnvshmem_host.so.3")
    if not is_whole:
        with pytest.raises(ep.Error, match=f"3.1.4 is loaded, .* the headers are {installed} in"):
            linker.headers()
        return
    (tmp_path / "include/non_abi").mkdir(parents=True)
    lines = map("#define NVSHMEM_VENDOR_{}_VERSION {}\n".format, ("MAJOR", "MINOR", "PATCH"), "314")
    (tmp_path / "include/non_abi/nvshmem_version.h").write_text("".join(lines))
    assert linker.headers() == tmp_path / "include"


def small_kernel(threads=32):
    return kernels.Kernel("clear_counts", {"kThreads": threads})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_EP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def edit_source(monkeypatch, name, addition):
    sources = dict(kernels.read_sources())
    sources[name] += addition
    monkeypatch.setattr(kernels, "read_sources", lambda: sources)


def test_the_key_changes_with_a_header_a_constant_and_the_architecture(monkeypatch):
    key = compiler.cache_key
    keys = [key(small_kernel(), 90), key(small_kernel(64), 90), key(small_kernel(), 80)]
    assert key(small_kernel(), 90) == keys[0]
    # The kernel includes this header through another.
    edit_source(monkeypatch, "arch/types.cuh", "\n")
    assert len({*keys, key(small_kernel(), 90)}) == 4


def test_eight_ranks_at_once_compile_once_and_leave_an_entry_that_is_used(cache, monkeypatch):
    builds, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *what: builds.append(what) or build(*what))
    with ThreadPoolExecutor(8) as pool:
        (cubin,) = set(pool.map(compiler.cached_cubin, [small_kernel()] * 8, [90] * 8))
    assert len(list(cache.iterdir())) == len(builds) == 1
    monkeypatch.delattr(compiler, "build")
    assert compiler.cached_cubin(small_kernel(), 90) == cubin


def test_a_damaged_or_unwritable_cache_costs_a_compile(cache, monkeypatch):
    cubin = compiler.cached_cubin(small_kernel(), 90)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.cached_cubin(small_kernel(), 90) == cubin
    monkeypatch.setenv("CUPY_EP_CACHE_DIR", str(entry / "under a file"))
    assert compiler.cached_cubin(small_kernel(), 90) == cubin


def test_a_failed_build_shows_the_compilers_words(monkeypatch):
    edit_source(monkeypatch, "arch/types.cuh", "#error on purpose\n")
    with pytest.raises(ep.Error, match=r"(?s)cannot compile clear_counts for sm_90.*on purpose"):
        compiler.build(small_kernel(), 90)
