"""The pages that list keys and metrics list all of them."""

import re

import pytest

from rlhf.config.loading import keys_of
from rlhf.config.page import settings_page
from rlhf.config.schemas import Config
from tests.cluster import ROOT
from tests.runs import metrics


def test_the_reference_of_keys_is_current():
    assert (ROOT / "docs" / "settings.md").read_text("utf-8") == settings_page(), "run make docs"


def test_a_row_has_the_values_the_default_and_the_meaning():
    assert "| `val.top_p` | number > 0, ≤ 1 | `1.0` | Sample from the likeliest" in settings_page()
    assert "| `data.train` | text or list of text | required | A file," in settings_page()
    assert [key for key, field in keys_of(Config).items() if not field.description] == []


@pytest.mark.slow
def test_every_metric_of_a_run_has_its_line(unbroken):
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text("utf-8"), re.MULTILINE)
    listed = {name for cell in cells for name in re.findall(r"`(.+?)`", cell)}
    logged = {name.replace("compute_score", "<part>") for row in metrics(unbroken) for name in row}
    assert logged - listed == set()
