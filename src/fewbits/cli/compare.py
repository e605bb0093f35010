"""fewbits compare"""

from contextlib import nullcontext
from pathlib import Path

from fewbits.cli.options import Overwrite, Quiet, options_of
from fewbits.cli.questions import Device, MovedModel, RunPath, load_language_model, open_run, printable
from fewbits.io.outputs import claim, paths_among
from fewbits.lm.runs.folder import files_of
from fewbits.lm.runs.run import Run
from fewbits.reports.comparison import SUFFIXES
from fewbits.runtime.progress import console

PRINTED_ROWS = 15


@options_of(Run.compare, skip=["other_texts"])
def compare(
    run: RunPath,
    text: Path,
    other_text: Path | None = None,
    /,
    *,
    out: Path | None = None,
    overwrite: Overwrite = False,
    model: MovedModel = None,
    device: Device = "cpu",
    quiet: Quiet = False,
    **options: object,
) -> None:
    """Find the features whose rates differ between two bodies of text, or between the groups of a table.

    Parameters
    ----------
    text
        A folder of documents, a table, a JSON Lines file, or one text file, whose paragraphs are the documents.
    other_text
        What to compare it with, unless it is grouped --by a column.
    out
        An .html page with examples, or a .csv file with every row.
    """
    opened, inputs = open_run(run), [*files_of(run), text, other_text, *paths_among(model)]
    with claim(out, inputs, overwrite=overwrite, suffixes=SUFFIXES) if out else nullcontext():
        load_language_model(opened, model, device)
        table = opened.compare(text, other_text, out=out, overwrite=True, verbose=not quiet, **options)  # type: ignore[arg-type]
    for note in table.attrs["notes"] if quiet else []:  # they say what was left out, which is no progress
        console.print(note)
    if len(table):
        shown = table.groupby("group", sort=False).head(max(1, PRINTED_ROWS // table["group"].nunique()))
        groups = [" ".join(str(group).split())[:40] for group in shown["group"].head(PRINTED_ROWS)]
        width = max(len("group"), *map(len, groups))
        print(f"{'group':<{width}} {'feature':>7} {'rate':>6} {'other_rate':>10} {'p_value':>8}  label")
        for group, row in zip(groups, shown.itertuples()):
            figures = f"{row.feature:>7} {row.rate:>6.1%} {row.other_rate:>10.1%} {row.p_value:>8.1g}"
            print(printable(f"{group:<{width}} {figures}  {row.label}"))
        print(f"\n{len(groups)} of {len(table):,} differences. A rate is the share of documents that have the feature.")
    else:
        print("No feature's rate differs by more than chance would give.")
    if out:
        print(f"Wrote {out}")
