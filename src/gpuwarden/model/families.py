"""Metrics as data, before an output gives them its format."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwarden.model.field import Kind
from gpuwarden.model.owners import Labels

# The labels and the value of one series. A label with an empty value counts as absent.
Series = tuple[Labels, int | float]


class Family(NamedTuple):
    """One metric with all its series. Outputs leave out a family that has none."""

    name: str
    kind: Kind
    help: str
    series: Sequence[Series] = ()
