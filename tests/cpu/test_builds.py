"""NVRTC builds, which need no GPU, and the cache that keeps them."""

import dataclasses
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cupy_ep.plan.constants import InPlace

import cupy_ep as ep
from cupy_ep.cli.bench.cases import CASES, Exchange, Experts, Layout
from cupy_ep.plan import constants, experts, kernels
from cupy_ep.plan.formats import ArraySpec, Payload
from cupy_ep.plan.layout import LayoutShape, layout_kernels
from cupy_ep.plan.nodes import Nodes
from cupy_ep.plan.sizes import FP8, Geometry
from cupy_ep.plan.tuning import Tuning
from cupy_ep.runtime import compiler, linker
from tests.conftest import needs_nvrtc

pytestmark = needs_nvrtc

PLAIN_KERNELS = "count_runs dispatch_announce combine_offer weights_send weights_receive"
NETWORK = ("ship", "collect")
# What a block may have, in KiB.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def kernels_of(case, architecture):
    if isinstance(case, Experts):
        sizes = case.exchange.hidden, case.intermediate
        return [
            experts.dequantize_kernel("bfloat16", sizes[0]),
            experts.matmul_kernel("bfloat16", *sizes, True),
            experts.matmul_kernel("bfloat16", *sizes[::-1], False),
        ]
    is_layout, case = isinstance(case, Layout), getattr(case, "exchange", case)
    if is_layout:
        return [*layout_kernels(LayoutShape(case.ranks, case.experts, case.top_k, case.ranks))]

    geometry, tuning = Geometry.of(case.config, case.ranks), Tuning.for_architecture(architecture)
    given = ArraySpec((1, case.hidden), FP8), ArraySpec((1, geometry.scales_per_row), "float32")
    arrays = given if case.payload == "given" else (None, None)
    payload = Payload.choose(
        geometry, *arrays, "fp8" if case.payload == "cast" else None, "float32"
    )
    in_place = InPlace(case.direct, case.direct)
    network = []
    if geometry.nodes.has_network:
        network += [constants.network_kernel(name, geometry.nodes, False) for name in NETWORK]
        network.append(dataclasses.replace(constants.QUIET, links_nvshmem=False))
    if geometry.forwards:
        network.append(constants.dispatch_relay(geometry, tuning, payload))
        network.append(constants.combine_relay(geometry, tuning))
    return [
        *network,
        constants.dispatch_send(geometry, tuning, payload, in_place),
        constants.dispatch_receive(geometry, tuning, payload, in_place),
        constants.combine_sum(geometry, tuning),
        constants.combine_copy(geometry, tuning, False),
        constants.combine_receive(geometry, tuning, False, case.direct),
        constants.JUNCTION,
        *(constants.plain_kernel(name, geometry, tuning) for name in PLAIN_KERNELS.split()),
    ]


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


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_builds_without_a_warning(architecture):
    cases = [
        CASES[name] for name in ("decode-direct", "nodes-2x4-prefill-forward", "layout", "experts")
    ]
    built = build_all(cases, architecture)
    assert {kernel.name for kernel, _ in built} == set(kernels.kernel_files())
    assert [log for _, log in built if "warning" in log] == []
    assert_shared_memory_fits(built, architecture)


def test_includes_run_one_way():
    below = {"common": set(), "experts": {"common"}, "layout": {"common"}, "exchange": {"common"}}
    below |= {folder: {"common", "exchange"} for folder in ("dispatch", "combine")}
    below["network"] = {"common", "exchange", "dispatch", "combine"}
    for name, text in kernels.read_sources().items():
        folder = name.partition("/")[0]
        assert set(re.findall(r'#include "(\w+)/', text)) <= {folder, *below[folder]}, name


def test_nothing_spills_on_sm_90_at_the_benchmarks_shapes():
    cases = [
        case
        for name, case in CASES.items()
        if not name.startswith(("length", "nodes", "tokens", "host"))
    ]
    cases += [CASES["nodes-8x1"], CASES["nodes-2x4-prefill-forward"]]
    for kernel, log in build_all(cases, 90):
        assert " 0 bytes stack frame, 0 bytes spill stores" in log, f"{kernel.name}: {log}"


def test_the_largest_config_fits_in_shared_memory():
    limits = {"max_tokens": 65536, "hidden": 32768, "experts": 4096, "top_k": 32, "ranks": 256}
    one_node = Exchange(payload="given", direct=True, **limits)
    nodes = Exchange(payload="given", ranks_per_node=2, **limits)
    assert_shared_memory_fits(build_all([one_node, nodes], 90), 90)


@pytest.mark.parametrize("number, architecture", [(0, 103), (0, 86), (1, 121), (2, 90)])
def test_the_network_kernels_link_with_nvshmem(number, architecture):
    cubin = compiler.build(constants.linked_kernels(Nodes(64, 8))[number], architecture).cubin
    # The variable through which the host library reaches a module.
    assert b"nvshmemi_device_state_d" in cubin


def test_a_failed_link_shows_the_linkers_words(monkeypatch):
    edit_source(
        monkeypatch,
        "layout/layout_clear.cu",
        "__device__ void gone();\n__global__ void f() { gone(); }",
    )
    with pytest.raises(ep.Error, match=r"(?s)cannot link layout_clear with NVSHMEM.*gone"):
        compiler.build(kernels.Kernel("layout_clear", {"kThreads": 32}, links_nvshmem=True), 90)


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
    return kernels.Kernel("layout_clear", {"kThreads": threads})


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
    edit_source(
        monkeypatch, "common/basics.cuh", "\n"
    )  # Which the kernel includes through another.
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
    edit_source(monkeypatch, "common/ptx.cuh", "#error on purpose\n")
    with pytest.raises(ep.Error, match=r"(?s)cannot compile layout_clear for sm_90.*on purpose"):
        compiler.build(small_kernel(), 90)
