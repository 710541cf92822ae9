"""The shape of the source tree: includes run one way, and links in the docs lead somewhere."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.daemon import ROOT

PUBLIC_HEADER = Path("core/include/tensord_plugin.h")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def includes():
    """Each (file, header) of the product."""
    for top in ("kernels", "core", "config", "server"):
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
