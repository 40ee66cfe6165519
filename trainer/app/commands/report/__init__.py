"""``command=report``: compares runs, or the jobs of a sweep. It reads files only, and needs no torch."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from trainer.app.commands.report import page
from trainer.app.commands.report.comparison import Comparison
from trainer.app.commands.report.run import Run
from trainer.app.config.overrides import expanded, key_of, parse
from trainer.app.console import format_table
from trainer.app.run.folder import RunFolder, runs_under
from trainer.chain import Refused
from trainer.chain.errors import suggest
from trainer.engine.checkpoint.files import atomic

log = logging.getLogger("trainer")


def report(name: str, overrides: Sequence[str]) -> int:
    """Prints a table of runs, and writes the page. Returns exit code 0.

    Args:
        name: A folder of runs. It is used if ``overrides`` has no ``run=``.
        overrides: The command line. Each ``run=`` names a folder, a glob, or a list of them.

    Raises:
        Refused: If a folder holds no run, or one of ``overrides`` would have no effect.
    """
    for line in overrides:
        if key_of(line) not in ("command", "run"):
            raise Refused(f"{key_of(line)} would have no effect on command=report. Leave it out.")
    values = [parse(line).value() for line in overrides if key_of(line) == "run"] or [name]
    roots = list(dict.fromkeys(root for value in values for root in _folders(value)))
    if not roots:
        raise Refused("run: the list is empty. Name the folder of a run or of a sweep.")
    common = Path(os.path.commonpath(roots))
    paths = dict.fromkeys(folder.path for root in roots for folder in runs_under(root))
    runs = [
        Run.read(RunFolder(path), str(path.relative_to(common)) if path != common else path.name)
        for path in paths
    ]
    comparison = Comparison(runs)
    log.info(format_table(comparison.table(runs)))
    for run in runs:
        if run.error:
            log.info(f"{run.name}: {run.error.splitlines()[0]}")
    if comparison.best is not None:
        log.info(f"The best is {comparison.best.name}: {comparison.labels[comparison.best]}")
    # A comparison does not replace the first folder's own report.
    title, file = (
        (common.name, "report.html") if len(roots) == 1 else (f"{len(runs)} runs", "comparison.html")
    )
    try:
        atomic.write_text(roots[0] / file, page.render(title, comparison))
    except OSError as error:
        raise Refused(f"run: {roots[0] / file} cannot be written: {error.strerror}.") from error
    log.info(f"The report is {RunFolder(roots[0])}/{file}")
    return 0


def _folders(value: object) -> list[Path]:
    """The folders that one value of ``run=`` names. Each holds a run or more."""
    if isinstance(value, list):
        return [folder for item in value for folder in _folders(item)]
    name = os.path.expanduser(expanded(str(value)))
    path = Path(os.path.abspath(name))
    if path.is_dir():
        if not runs_under(path):
            raise Refused(f"run: {value} holds no run. Name the folder of a run or of a sweep.")
        return [path]
    # A list arrives as text if it is quoted, as one with spaces or parentheses in a name has to be.
    listed = name[1:-1] if name.startswith("[") and name.endswith("]") else name
    if len(parts := listed.split(",")) > 1:
        return _folders([part.strip() for part in parts if part.strip()])
    matches = [Path(os.path.abspath(match)) for match in sorted(glob.glob(name)) if os.path.isdir(match)]
    if found := [match for match in matches if runs_under(match)]:
        return found
    others = [other.name for other in path.parent.glob("*/")]
    raise Refused(f"run: {value} is not a folder. {suggest(path.name, others, 'Beside it')}")
