"""The pages that list keys and metrics list all of them, and no page has a dead link."""

import re

import pytest

from rlhf.config.loading import keys_of
from rlhf.config.page import settings_page
from rlhf.config.schemas import Config
from tests.cluster import ROOT
from tests.runs import metrics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """The names that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_reference_of_keys_is_current():
    assert (ROOT / "docs" / "settings.md").read_text("utf-8") == settings_page(), "run make docs"


def test_a_row_has_the_values_the_default_and_the_meaning():
    assert "| `val.top_p` | number > 0, ≤ 1 | `1.0` | Sample from the likeliest" in settings_page()
    assert "| `model.path` | text | required | The policy" in settings_page()
    assert [key for key, field in keys_of(Config).items() if not field.description] == []


@pytest.mark.slow
def test_every_metric_of_a_run_has_its_line(unbroken):
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text("utf-8"), re.MULTILINE)
    listed = {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}
    logged = {name.replace("compute_score", "<part>") for row in metrics(unbroken) for name in row}
    assert logged - listed == set()
