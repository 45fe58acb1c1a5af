"""The manual's snippets that need no GPU, its links and its repeated figures."""

import inspect
import re
import runpy
import shlex
import sys
from functools import reduce

import pytest

import cupy_ep as ep
from cupy_ep.cli import main
from cupy_ep.cli.bench.cases import CASES
from tests.manual import PAGES, ROOT, snippet, snippets

from .test_package import python

# Each is run here, in tests/gpu/test_manual.py or in tests/frameworks. The simulator's sample
# report is compared in tests/simulator/test_planted_faults.py.
TESTED = {
    "README.md": ["sh", "python"],
    "api.md": ["text", "text"],
    "balance.md": ["python"],
    "compilers.md": ["python"],
    "deepep.md": ["sh", "diff"],
    "faults.md": ["python"],
    "frameworks.md": ["python"],
    "nodes.md": ["sh", "sh"],
    "testing.md": ["text"],
    "training.md": ["python"],
}


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_is_left_without_a_test(page):
    assert [language for language, _ in snippets(page)] == TESTED.get(page, [])


def test_ci_runs_the_readmes_commands_to_the_letter():
    commands = [line.partition("#")[0].strip() for line in snippet("README.md", "sh").splitlines()]
    assert len(commands) == 2
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())


def test_the_api_page_has_each_calls_parameters():
    text = "".join(text for _, text in snippets("api.md"))
    calls = dict(re.findall(r"buffer\.(\w+)\((.*?)\) ->", text, re.DOTALL))
    assert set(calls) == {"dispatch", "combine", "combine_weights"}
    for name, parameters in calls.items():
        written = inspect.signature(eval(f"lambda self, {' '.join(parameters.split())}: None"))
        real = inspect.signature(getattr(ep.Buffer, name))
        for ours, theirs in zip(written.parameters.values(), real.parameters.values(), strict=True):
            assert (ours.name, ours.kind) == (theirs.name, theirs.kind)
            # None stands for "as in handle or out", and otherwise for the default on the page.
            assert theirs.default in (ours.default, None)


# What the names in the manual's signatures stand for.
OWNERS = vars(ep) | {
    **{name: getattr(ep, name.title()) for name in ("buffer", "config", "group", "placement")},
    "moe": ep.MoE,
}


def written_signatures():
    """Those that begin a line or a table's row, as the callable and its parameters."""
    text = "\n".join(PAGES[page].read_text() for page in ("api.md", "layer.md", "balance.md"))
    for name, parameters in re.findall(r"^(?:\| )?`([\w.]+)\(([^`\"]*?(?:\".*?\")?)\)", text, re.M):
        first, *rest = name.split(".")
        owner = OWNERS.get(first) or getattr(ep.Checkpoint, first, None)
        if name == "config":
            owner = ep.Checkpoint.config
        if owner is not None:
            target = ep.MoE.__call__ if name == "moe" else reduce(getattr, rest, owner)
            yield pytest.param(target, parameters.split(", "), id=name)


@pytest.mark.parametrize(("target", "written"), [*written_signatures()])
def test_a_written_signature_is_the_real_one(target, written):
    parameters = inspect.signature(target).parameters
    real = [name for name in parameters if name != "self"]
    defaults = dict(one.lstrip("*").partition("=")[::2] for one in written if one.strip("*."))
    # With an ellipsis, a table on the page has the others.
    assert [*defaults] == [name for name in real if name in defaults or "..." not in written]
    for name, text in defaults.items():
        default = eval(text.replace(" GiB", " << 30")) if text else inspect.Parameter.empty
        assert parameters[name].default == default, name


@pytest.mark.parametrize("name", [name for name in ep.__all__ if name[0].isupper()])
def test_every_public_class_and_its_methods_are_in_the_manual(name):
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES.values())))
    members = {member for member in vars(getattr(ep, name)) if not member.startswith("_")}
    assert {name, *members} <= words


def test_the_changed_import_gives_deepeps_names():
    names = {}
    exec(snippet("deepep.md", "diff").partition("+ ")[2], names)
    assert {"Buffer", "Config", "EventHandle", "EventOverlap"} <= set(dir(names["deep_ep"]))


def test_the_command_that_stands_in_for_deepep():
    _, name, _, *arguments = shlex.split(snippet("deepep.md", "sh"))
    result = python("-m", "cupy_ep", name, sys.executable, *arguments)
    assert result.stdout == f"{ep.deep_ep.Buffer}\n"


def test_the_plan_command(capsys):
    assert main(shlex.split(snippet("nodes.md", "sh", "cupy-ep plan"))[1:]) == 0
    assert "forwarded" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def rows_of_cases(page):
    rows = re.findall(r"^\| `([\w-]+)` \|(.*)", PAGES[page].read_text(), re.MULTILINE)
    return {case: set(re.findall(r"\d+ / \d+", rest)) for case, rest in reversed(rows)}


def test_the_readme_repeats_the_benchmarks_figures():
    headline, every = rows_of_cases("README.md"), rows_of_cases("benchmarks.md")
    assert headline
    assert set(headline) <= set(CASES)
    for case, figures in headline.items():
        assert figures <= every[case], case


def test_the_readmes_plot_is_drawn_from_the_benchmarks_table():
    pytest.importorskip("matplotlib")
    dispatch, _ = runpy.run_path(str(ROOT / "docs/draw_speed.py"))["draw"]().axes
    ours, theirs = dispatch.texts[2].get_text().removesuffix(" µs").split(" against ")
    firsts = {pair.partition(" ")[0] for pair in rows_of_cases("README.md")["decode"]}
    assert {ours, theirs} == firsts
