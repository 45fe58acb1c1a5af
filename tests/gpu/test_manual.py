"""The manual's snippets and examples, as they are written. The tests supply the names they use."""

import contextlib
import dataclasses
import io
import os
import shlex
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import cupy_ep as ep
from cupy_ep import reference
from tests import checkpoints, compare, samples
from tests.host.support import small_config, to_gpu
from tests.manual import ROOT, run_snippet, snippet

from .test_launchers import mpirun, output_of, program

pytestmark = pytest.mark.gpu

INPUTS = ("x", "topk_idx", "topk_weights")


def readme():
    rng = np.random.default_rng(0)
    batches = [samples.on_grid(rng, (16, 144), 2**-2, "bfloat16") for _ in range(3)]
    first, *later = map(to_gpu, batches)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write(Path(folder), *checkpoints.deepseek_fp8()[:2])
        out = run_snippet("README.md", folder=folder, x=first, batches=later)["out"].get()
        wanted = reference.moe(batches[-1], *ep.Checkpoint(folder).read(checkpoints.LAYER))
    compare.rows_are_near(out, wanted, is_fp8=True)
    print("as the reference")


def test_the_readmes_layer():
    assert "as the reference" in output_of(*program(readme, __name__))


def direct_mode(group):
    config, rng = small_config(), np.random.default_rng(group.rank)
    batch = samples.batch(rng, config, [20]).of_rank(0)

    def experts(got, out):
        out[...] = (got.source % config.max_tokens).astype("float32")[:, None]

    with ep.Buffer(group, config) as buffer:
        given = dict(zip(INPUTS, map(to_gpu, batch[:3]), strict=True))
        names = run_snippet("training.md", **given, ep=ep, buffer=buffer, experts=experts)
        for _ in range(2):
            names["graph"].launch()
        buffer.check()
        # Each of a token's ranks has answered with the token's number.
        ranks = reference.get_dispatch_layout(batch.topk_idx, 8, group.size).token_in_rank
        assert (ranks.sum(axis=1) * np.arange(20) == names["out"].get().T).all()


def masking(group):
    config = small_config()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        names = run_snippet("faults.md", ep=ep, dataclasses=dataclasses, group=group, config=config)
    assert printed.getvalue() == ("[0, 1, 2]\n" if group.rank == 3 else "[3]\n")
    assert names["buffer"].masked_ranks == []


def direct_mode_and_masking(group):
    direct_mode(group)
    masking(group)
    return group.rank


def test_direct_mode_and_masking():
    assert ep.spawn(direct_mode_and_masking, 4) == [0, 1, 2, 3]


def test_gradients_in_pytorch():
    (alone,) = ep.LocalCluster(small_config(), 1).buffers
    torch = pytest.importorskip("torch")
    x = torch.ones((5, 256), dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weights = torch.full((5, 2), 0.5, device="cuda", requires_grad=True)
    ids = torch.tensor([[0, 7]] * 5, device="cuda")
    given = dict(zip(INPUTS, (x, ids, weights), strict=True))
    run_snippet("frameworks.md", **given, ep=ep, buffer=alone, experts=lambda rows, _: 3 * rows)
    assert (x.grad == 3).all()
    assert (weights.grad == 3 * 256).all()


def test_doctor_under_mpirun():
    doctor, bench = snippet("nodes.md", "sh", "doctor").splitlines()
    assert bench == doctor.replace("doctor", "bench")  # Which test_launchers.py runs.
    launcher, flag, _, command, *arguments = shlex.split(doctor)
    assert (launcher, flag, command) == ("mpirun", "-n", "cupy-ep")
    assert "round trips: 2 ranks" in output_of(
        *mpirun(2), sys.executable, "-m", "cupy_ep", *arguments
    )


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_example(example):
    needs = {"qwen3_moe": "transformers", "jax_layer": "jax", "torch_layer": "torch"}
    if not find_spec(module := needs.get(example.stem, "cupy")):
        pytest.skip(f"needs {module}")
    paths = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run(
        [sys.executable, example], env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=300
    )
