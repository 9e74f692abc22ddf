"""Writes the tables of the metrics page from the catalogue: `make docs`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuwarden.integrations.slurm.resolver import CONTRADICTED_JOBS
from gpuwarden.metrics import own
from gpuwarden.model import catalogue
from gpuwarden.model.field import Field, FieldScope
from gpuwarden.usage.families import OWNER_FAMILIES, TEAM_FAMILIES

MARK = "<!-- The rest is written by `make docs`. -->\n"

_ON = {
    FieldScope.BOARD: "GPU",
    FieldScope.UNPARTITIONED: "GPU without MIG",
    FieldScope.ALLOCATABLE: "slice, or GPU without MIG",
    FieldScope.EVERY_DEVICE: "GPU and slice",
}


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _field_row(field: Field) -> list[str]:
    name, current = _code([field.name]), catalogue.current_name(field)
    return [
        f"**{name}**" if field.name in catalogue.DEFAULT_NAMES else name,
        *(str(field.id), field.kind, field.unit.label, _ON[field.scope], field.help),
        _code([current] if current != field.name else []),
        _code(each for each in field.spellings[1:] if each != current),
    ]


def tables() -> str:
    rows = [
        [_code([family.name]), family.kind, _code((*labels, *family.labels)), family.help]
        for families, labels in (
            (own.DEVICE_METRICS + own.FIGURE_METRICS + own.XID_METRICS, ()),
            (own.GPU_REPAIR_METRICS + own.NODE_METRICS, ()),
            (own.OWNER_METRICS, ("source", "…")),
            (own.UNRESOLVED_METRICS + own.SOURCE_METRICS + own.WORKER_METRICS, ("source",)),
            (own.REPAIR_METRICS + own.BUILD_METRICS, ()),
        )
        for family in families
    ]
    rows += [[_code([each.name]), each.kind, "", each.help] for each in (CONTRADICTED_JOBS,)]
    rows += [
        [_code([each.name]), each.kind, _code(labels), each.help]
        for families, labels in (
            (TEAM_FAMILIES, ("source", "model", "user", "account", "partition", "namespace")),
            (OWNER_FAMILIES, ("source", "…", "run")),
        )
        for each in families.values()
    ]
    text = _table("## gpuwarden's own metrics", ("Name", "Type", "More labels", "Meaning"), rows)
    text += (
        "\n## DCGM fields\n\nThe default set is in bold. `--names` chooses between the first\n"
        "name and the current name. A counters file may also use the other names.\n"
    )
    heads = ("Name", "Id", "Type", "Unit", "On", "Meaning", "Current name", "Other names")
    for group in catalogue.GROUPS:
        title = f"### {(group.__doc__ or '').rstrip('.')}"
        text += _table(title, heads, map(_field_row, group.FIELDS))
    rescaled = [
        [_code([catalogue.classic_name(field)]), _code([field.name]), field.unit.label]
        for field in catalogue.FIELDS.values()
        if field.name not in catalogue.INTERNAL
        if field.id is None
    ]
    title = (
        "### Current names in another unit\n\nA counters file may use any of these. `--names` "
        "translates only those that the tables above\ngive as the current name."
    )
    return text + _table(title, ("Classic", "Current", "Unit"), rescaled)


def updated(page: str) -> str:
    return page[: page.index(MARK)] + MARK + tables()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
