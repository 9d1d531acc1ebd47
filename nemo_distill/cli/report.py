from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the run's report.html; for several, ./report.html.")
    ] = None,
) -> None:
    """Write one HTML page on a run, or on several side by side."""
    from nemo_distill.report.page import write_report
    from nemo_distill.runs.folder import RunFolder

    folders = [RunFolder.existing(run) for run in runs]
    to = to or (folders[0].path if len(folders) == 1 else Path())
    print(write_report(folders, (to / "report.html" if to.is_dir() else to).absolute()))
