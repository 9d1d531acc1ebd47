from pathlib import Path
from typing import Annotated

import typer

from nemo_distill.errors import BadInput


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the run's report.html; for several, ./report.html.")
    ] = None,
) -> None:
    """Write one HTML page on a run, or on several side by side."""
    from nemo_distill.report.page import is_report, write_report
    from nemo_distill.runs.folder import RunFolder

    folders = [RunFolder.existing(run) for run in runs]
    file = to or (folders[0].path if len(folders) == 1 else Path())
    if file.is_dir() and (file := file / "report.html").exists() and not is_report(file):
        raise BadInput(f"{file} is not a report of ours, and would be replaced; give --to FILE")
    print(write_report(folders, file.absolute()))
