"""The page of an audit's findings. No page shows a cell of a column that was left out of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import pandas as pd

from fewbits.density.tables.audit import Audit
from fewbits.density.tables.data.kinds import LEFT_OUT
from fewbits.reports.page import render

FIRST_FINDINGS, MAX_FINDINGS = 100, 2000
MAX_CELLS = 60  # of a row, beside its finding


@dataclass
class Entry:
    """A finding, with the other places that have the same one."""

    unit: str
    places: list[object]
    column: str
    found: str
    expected: str
    reason: str
    p_value: float
    cells: list[tuple[str, object]]


def source_of(frame: pd.DataFrame) -> str:
    """The name of the file that a frame was read from, if any."""
    return PurePath(str(frame.index.name).rpartition(", ")[0]).name


def entries_of(findings: pd.DataFrame, frame: pd.DataFrame, modelled: Sequence[int]) -> list[Entry]:
    # A DataFrame's own index may be an identifier, so its rows go by number.
    is_file = bool(source_of(frame))
    unit = str(frame.index.name).rpartition(", ")[2] if is_file else "row"
    shown = frame.iloc[findings["row"], sorted(modelled)[:MAX_CELLS]]
    names = [str(name).strip() for name in shown.columns]
    entries: dict[tuple[str, str], Entry] = {}
    for finding, cells in zip(findings.itertuples(), shown.astype(object).to_numpy(na_value="").tolist()):
        facts = finding.column, finding.found, finding.expected, finding.reason, finding.p_value
        entry = entries.setdefault((finding.column, finding.found), Entry(unit, [], *facts, list(zip(names, cells))))
        entry.places.append(frame.index[finding.row] if is_file else finding.row)
    return list(entries.values())


def audit_page(audit: Audit) -> str:
    return render(
        "audit.html",
        name=f"Audit of {source_of(audit.frame) or 'a table'}",
        n_rows=len(audit.frame),
        n_findings=len(audit.findings),
        by_column=audit.findings["column"].value_counts().to_dict(),
        entries=entries_of(audit.findings[:MAX_FINDINGS], audit.frame, audit.modelled),
        n_first=FIRST_FINDINGS,
        n_unlisted=max(0, len(audit.findings) - MAX_FINDINGS),
        rules=list(audit.rules.itertuples()),
        left_out={name: kind for name, kind in audit.kinds.items() if kind in LEFT_OUT},
    )
