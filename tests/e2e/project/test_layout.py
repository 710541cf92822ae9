"""The shape of the source tree: includes and calls run one way, and the docs' links resolve."""

import graphlib
import json
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.daemon import BUILD, ROOT
from support.programs import run

PRODUCT = ("kernels", "core", "config", "server")
PUBLIC_HEADER = Path("core/include/tensord_plugin.h")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def includes():
    """Each (file, header) of the product."""
    for top in PRODUCT:
        for path in (ROOT / top).rglob("*"):
            if path.suffix not in (".c", ".h", ".cu"):
                continue
            file = path.relative_to(ROOT)
            for name in re.findall(r'^# *include "(.+)"', path.read_text(), re.M):
                assert file != PUBLIC_HEADER and (ROOT / name).exists(), (file, name)
                yield file, Path(name)


def test_directories_include_each_other_without_a_cycle():
    needs = defaultdict(set)
    for file, header in includes():
        needs[file.parent] |= {header.parent} - {file.parent}
    assert Path("core/base") in needs[Path("core/view")]
    graphlib.TopologicalSorter(needs).prepare()


def test_includes_follow_the_order_that_the_guide_gives():
    guide = (ROOT / "docs/architecture.md").read_text()
    order = [Path(name) for name in re.findall(r"^\| `(\S+)/` \|", guide, re.M)]
    assert [directory for directory in order if not (ROOT / directory).is_dir()] == []

    def place(file):
        if file == Path("server/main.c"):
            return len(order)
        listed = [order.index(parent) for parent in file.parents if parent in order]
        assert listed, f"docs/architecture.md does not list {file.parent}"
        return listed[0]

    assert [(file, header) for file, header in includes() if place(header) > place(file)] == []


def product_objects():
    """Each (source, object) of the product. A kernel has an object for each instruction set."""
    for unit in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(unit["file"])
        made = Path(unit["directory"], re.search(r" -o (\S+)", unit["command"])[1])
        is_ours = any(source.is_relative_to(ROOT / top) for top in PRODUCT)
        if is_ours and source.suffix == ".c":
            yield str(source.relative_to(ROOT)), made


def calls_between(objects):
    """By (caller, callee), the functions that one source uses and the other defines."""
    defined, used = defaultdict(set), set()
    for source, made in objects:
        for line in run("nm", "--portability", "--extern-only", made).stdout.splitlines():
            name, kind = line.split()[:2]
            if kind == "T":
                defined[name].add(source)
            elif kind == "U":
                used.add((source, name))
    calls = defaultdict(set)
    for caller, name in used:
        for callee in defined[name] - {caller}:
            calls[caller, callee].add(name)
    return calls


def mutual(calls):
    return {pair: names for pair, names in calls.items() if pair[::-1] in calls}


def test_no_two_files_call_each_other():
    calls = calls_between(product_objects())
    assert "td_admit" in calls["server/http/request.c", "server/http/admission.c"]
    assert mutual(calls) == {}


def test_two_files_that_call_each_other_are_found(tmp_path):
    for name, callee in ["ab", "ba", "ca"]:
        text = f"void {callee}(void); void {name}(void) {{ {callee}(); }}"
        run("cc", "-xc", "-c", "-", "-o", tmp_path / name, input=text)
    calls = calls_between((name, tmp_path / name) for name in "abc")
    assert mutual(calls) == {("a", "b"): {"b"}, ("b", "a"): {"a"}}


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_their_anchors_resolve(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
