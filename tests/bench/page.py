"""The results in docs/performance.md. Each lies between <!-- suite NAME --> and <!-- end -->."""

import re
from collections.abc import Mapping, Sequence

from support.daemon import ROOT

PAGE = ROOT / "docs/performance.md"
RESULT = re.compile(r"<!-- suite (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)


def write_results(results: Mapping[str, Sequence[str]]) -> None:
    """A suite that has no lines, because it was skipped, keeps those that the page has."""

    def replace(old: re.Match[str]) -> str:
        lines = results.get(old[1])
        return (
            "\n".join([f"<!-- suite {old[1]} -->", "", *lines, "", "<!-- end -->"])
            if lines
            else old[0]
        )

    PAGE.write_text(RESULT.sub(replace, PAGE.read_text()))


def read_tables() -> dict[str, list[list[str]]]:
    """The cells of each suite's rows."""
    return {
        suite: [
            [cell.strip() for cell in line.split("|")[1:-1]]
            for line in text.strip().splitlines()[2:]
        ]
        for suite, text in RESULT.findall(PAGE.read_text())
    }
