"""The DeepEP dispatchers of vLLM 0.35.0 and SGLang 1.0.1, unedited, on four ranks of one GPU.

Neither engine need be installed. Put their wheels in the folder $CUPY_EP_TEST_ENGINES:

    pip download --no-deps --dest "$CUPY_EP_TEST_ENGINES" vllm==0.35.0 sglang==1.0.1
"""

import sys
from importlib.util import find_spec

import pytest

from .engines import wheels
from .test_launchers import run_side_by_side

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

RANKS = 4


def rank_program(engine, rank, store):
    launcher = [sys.executable, "-m", "cupy_ep", "as-deep-ep"]
    command = [sys.executable, "-m", "tests.gpu.engines.rank", engine, str(rank), str(RANKS), store]
    return f"import os; os.execv({sys.executable!r}, {launcher + command!r})"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_dispatchers_give_the_dense_sums(engine, tmp_path, monkeypatch):
    if not wheels.find_wheel(engine):
        pytest.skip(f"needs {engine}-*.whl in the folder ${wheels.FOLDER_VARIABLE}")
    if engine == "vllm" and not find_spec("triton"):
        pytest.skip("needs Triton")
    monkeypatch.setenv("CUPY_CACHE_DIR", str(cupys_kernels := tmp_path / "cupy"))
    log, store = tmp_path / "log", f"file://{tmp_path}/store"
    try:
        codes = run_side_by_side([rank_program(engine, rank, store) for rank in range(RANKS)], log)
    finally:
        print(output := log.read_text())
    assert codes == [0] * RANKS
    assert output.count("deep_ep.Buffer is from cupy_ep.") == RANKS
    assert output.count(": 0 failures") == RANKS
    assert not any(cupys_kernels.glob("*.cubin"))
