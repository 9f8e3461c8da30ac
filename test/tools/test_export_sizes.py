"""A maintainer must be able to take a patch without taking the series."""

import statistics
from pathlib import Path

import pytest

from flexfork.series import release_number
from flexfork.series_file import load_series


@pytest.fixture(scope="module")
def mails():
    """For each patch that is open on the newest base, the mails of its export."""
    series = load_series(Path(__file__).resolve().parents[2])
    base = max(series.bases, key=release_number)
    return {
        patch.name: len(series.stack(patch, base))
        for patch in series.patches
        if base not in patch.fixed_upstream
    }


def test_the_median_export_has_at_most_3_mails(mails):
    assert statistics.median(mails.values()) <= 3


def test_no_export_has_more_than_15_mails(mails):
    assert {name: count for name, count in mails.items() if count > 15} == {}
