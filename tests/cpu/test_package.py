"""The package as a user gets it, in a new process that sees no GPU."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import cupy_ep as ep
from tests.conftest import needs_nvrtc

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


def test_the_import_loads_no_framework_and_no_cuda_library():
    # Some CUDA wheels import their namespace when Python starts.
    program = "import sys; before = {*sys.modules}; import cupy_ep; print(*{*sys.modules} - before)"
    loaded = {name.partition(".")[0] for name in python("-c", program).stdout.split()}
    assert "cupy_ep" in loaded
    assert not {"torch", "jax", "cupy", "cuda", "nvshmem", "mpi4py", "numba", "matplotlib"} & loaded


def imports_of(path):
    """The package's modules that one imports at its top, `if TYPE_CHECKING` included."""
    tree = ast.parse(path.read_text())
    guarded = [node for one in tree.body if isinstance(one, ast.If) for node in one.body]
    for node in (*tree.body, *guarded):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = [
                    (one.with_suffix(".py"), one / "__init__.py")
                    for one in (base / alias.name, base)
                ]
                yield next(file for files in candidates for file in files if file.is_file())


def test_imports_run_one_way():
    package = ROOT / "cupy_ep"
    imports = {path: {*imports_of(path)} - {path} for path in package.rglob("*.py")}
    TopologicalSorter(imports).prepare()
    for folder, below in {
        "plan": ["errors.py"],
        "runtime": ["errors.py", "compilers.py", "plan"],
    }.items():
        used = {one for path in (package / folder).glob("*.py") for one in imports[path]}
        assert {one.relative_to(package).parts[0] for one in used} == {folder, *below}


def test_the_adapters_use_the_public_api_alone():
    package = ROOT / "cupy_ep"
    folders = "torch", "jax"
    paths = [path for folder in folders for path in (package / folder).glob("*.py")]
    pytorchs = (
        "_current_level",
        "_ddp_params_and_buffers_to_ignore",
        "_get_active_ddp_module",
        "_module_parameters",
    )
    for path in (package / "transformers.py", *paths):
        depth = len(path.relative_to(package).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == depth:
                public = {None: ep.__all__, "torch": ("combine", "dispatch")}.get(node.module, ())
                assert {alias.name for alias in node.names} <= set(public), path
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                is_own = ast.unparse(node.value) == "self"
                assert is_own or node.attr in pytorchs, f"{path}: {ast.unparse(node)}"


@needs_nvrtc
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path)
    where = "from cupy_ep.plan.kernels import SOURCE_DIRECTORY; print(SOURCE_DIRECTORY)"
    assert python("-c", where, cwd=tmp_path).stdout.strip() == str(tmp_path / "cupy_ep/kernels_cu")

    result = python("-m", "cupy_ep", "demo", "-n", "3", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for words in ("No GPU here", "NVRTC compiled dispatch for", "The NumPy reference matches"):
        assert words in result.stdout


@needs_nvrtc
def test_doctor_gives_a_remedy_for_each_failure():
    result = python("-m", "cupy_ep", "doctor")
    assert result.returncode == 1
    assert "FAILED  GPU: no usable NVIDIA GPU" in result.stdout
    assert result.stdout.count("FAILED") == result.stdout.count("Remedy: ")
    for subject in ("NVRTC", "nvJitLink", "NVSHMEM", "device link"):
        assert f"ok      {subject}: " in result.stdout


@needs_nvrtc
def test_a_command_that_cannot_run_says_why_in_one_line():
    for arguments, words in (
        (["bench"], "no usable NVIDIA GPU"),
        (["bench", "fast"], "there is no case fast; the cases are decode,"),
        (["demo", "-n", "0"], "-n must be from 1 to 256"),
    ):
        result = python("-m", "cupy_ep", *arguments)
        assert result.returncode == 1
        assert result.stderr.startswith(f"cupy-ep: {words}")
        assert result.stderr.count("\n") == 1
