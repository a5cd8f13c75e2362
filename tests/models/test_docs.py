"""docs/models.md holds the tables of families. To see them: python -m tests.models.test_docs"""

from pathlib import Path

from tests.families import FAMILIES, POOLING_FAMILIES
from tests.models.vision import VISION_FAMILIES


def tables():
    for families in (FAMILIES, POOLING_FAMILIES, VISION_FAMILIES):
        rows = [
            (f.title, f"`{getattr(f, 'model_type', key)}`", f.covers, f.real_weights)
            for key, f in families.items()
        ]
        head = [("Family", "`model_type`", "The check includes", "Also run with"), ["---"] * 4]
        yield "".join(f"| {' | '.join(row)} |\n" for row in head + rows)


def test_the_docs_hold_the_tables():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert all(table in text for table in tables())


if __name__ == "__main__":
    print(*tables(), sep="\n")
