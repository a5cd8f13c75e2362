"""The docs' generated tables. To rewrite them: python -m tests.docs.test_tables

A page holds each between `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import json
import re
from pathlib import Path

import pytest

from tests.docs.options import OPTIONS, option_tables
from tests.engine import test_combinations
from tests.families import POOLING_FAMILIES, decoder_families
from tests.models.vision import ALL_VISION_FAMILIES
from vllm_qaic.config.tables import SETTINGS
from vllm_qaic.features.spec_decode.methods import METHODS
from vllm_qaic.models.census import CENSUS_FILE, PASSED_TYPES
from vllm_qaic.planner.combinations import CONFLICTS
from vllm_qaic.program.known_passes import PASSES

DOCS = Path(__file__).parents[2] / "docs"
_TABLE = re.compile(r"<!-- table: (.+?) -->\n.*?<!-- end of table -->", re.DOTALL)


def _families(families):
    rows = [
        [
            family.title,
            f"`{getattr(family, 'model_type', key.partition('-')[0])}`",
            family.covers,
            family.real_weights,
        ]
        for key, family in families.items()
    ]
    return [["Family", "`model_type`", "The check includes", "Also run with"], *rows]


def _census():
    result = json.loads(CENSUS_FILE.read_text())
    entries = result["types"]
    rows = {row.title: row for row in decoder_families().values()}
    rows = {title: rows[title] for title in sorted(rows, key=str.lower)}
    counted = [name for name, entry in entries.items() if entry["in_vllm"]]
    passed = PASSED_TYPES.intersection(counted)
    totals = [result["vllm"], result["transformers"], str(len(counted)), str(len(passed))]
    failures = [[f"`{name}`", e["failure"]] for name, e in entries.items() if "failure" in e]
    return {
        "census": [["vLLM", "transformers", "Types that both have", "That pass"], totals],
        "decoders": _families(
            {t: row for t, row in rows.items() if row.model_type in PASSED_TYPES}
        ),
        "failures": [["`model_type`", "Why it fails"], *failures],
    }


def _combinations():
    def rows(gives_way):
        return sorted(
            [
                row.first.name,
                row.second.name
                + (f" (unless it also has {row.unless.name})" if row.unless else ""),
                f"{row.reason[0].upper()}{row.reason[1:]}.".replace("VLLM can", "vLLM can"),
            ]
            for row in CONFLICTS
            if row.gives_way == gives_way
        )

    methods = ", ".join(method.name for method in METHODS if not method.allows_async)
    reason = "Each step's drafts follow from the last step's tokens."
    heading = ["Feature", "With", "Why"]
    return {
        "give way": [heading, ["async scheduling", methods, reason], *rows(gives_way=True)],
        "refused": [heading, *rows(gives_way=False)],
        "tested": test_combinations.table(),
    }


def _passes():
    rows = [
        [f"`{kind.__name__}`", kind.__doc__.splitlines()[0], kind.shown or "No"] for kind in PASSES
    ]
    return {"passes": [["Pass", "What it does", "Shown"], *sorted(rows)]}


# For each page, a function that gives its tables by name.
PAGES = {
    "combinations.md": _combinations,
    "card.md": _passes,
    "configuration.md": option_tables,
    "models.md": lambda: {
        **_census(),
        "vision-language": _families(ALL_VISION_FAMILIES),
        "pooling": _families(POOLING_FAMILIES),
    },
}


def rewritten(page):
    """The page's text, with its tables as the code now gives them."""
    text = (DOCS / page).read_text(encoding="utf-8")
    tables = PAGES[page]()
    assert sorted(_TABLE.findall(text)) == sorted(tables), f"{page} must mark each table once."

    def render(match):
        heading, *rows = tables[match[1]]
        lines = [f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows)]
        return f"<!-- table: {match[1]} -->\n\n{''.join(lines)}\n<!-- end of table -->"

    return _TABLE.sub(render, text)


@pytest.mark.parametrize("page", PAGES)
def test_the_tables_are_up_to_date(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert text == rewritten(page), "Run: python -m tests.docs.test_tables"


def test_each_setting_is_described_once():
    described = [name for options in OPTIONS.values() for name in options]
    assert sorted(described) == sorted(setting.names.split()[0] for setting in SETTINGS)


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(rewritten(page), encoding="utf-8")
