"""fewbits audit"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fewbits.cli.inputs import apply_reading
from fewbits.cli.options import FLAGS, Overwrite, Quiet, Reading, pairs
from fewbits.io.outputs import claim, write_text

PAGES, TABLES = (".html", ".htm"), (".csv", ".tsv", ".parquet")


def audit(
    table: Path,
    /,
    *,
    out: Path,
    kinds: str | None = None,
    reading: Reading | None = None,
    device: str = "cpu",
    random_state: Annotated[int, Parameter(FLAGS["random_state"])] = 0,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """List the suspect cells of a table, the oddest first: each with what was expected there, and why.

    Parameters
    ----------
    table
        A CSV, TSV, Excel or Parquet file.
    out
        A page, as .html; or a table of findings, as .csv, .tsv or .parquet.
    kinds
        The kind of any column that is not to be inferred, as zip=category,note=text.
    device
        cpu, any PyTorch device, or auto for a GPU if there is one.
    random_state
        The seed.
    """
    with claim(out, [table], overwrite=overwrite, suffixes=TABLES + PAGES) as path:
        from fewbits.density.tables.audit import run_audit  # loads pandas and PyTorch
        from fewbits.density.tables.model import TableModel
        from fewbits.io.tabular.tables import write_table
        from fewbits.reports.audit import audit_page

        model = TableModel(device=device, random_state=random_state)
        model.set_params(kinds=pairs("kinds", kinds.split(",")) if kinds else None)
        apply_reading(model, reading)
        result = run_audit(table, model, verbose=not quiet)
        if path.suffix.lower() in PAGES:
            write_text(path, audit_page(result))
        else:
            findings = result.findings.round({"p_value": 8})
            findings.insert(0, "line", result.frame.index[findings["row"]])
            write_table(path, [findings], separator=None)
    print(f"{len(result.findings):,} findings in {len(result.frame):,} rows are in {out}")
