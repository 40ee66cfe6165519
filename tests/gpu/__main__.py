"""Checks this machine's GPU, measures it against the peers, and prints one table. See docs/gpu.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu import report, wheels

TESTS = ("tests/gpu", "tests/blocks/test_offload.py")


def parse():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other arguments go to python -m benchmarks.peers, and leave out the fine-tunes."
    parser.add_argument("--report", type=Path, default=wheels.ROOT / "outputs" / "gpu-report.md")
    parser.add_argument("--json", type=Path, help="also keep every round's figures here")
    return parser.parse_known_args()


def run(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=wheels.ROOT).returncode


def checks(scratch):
    results = scratch / "checks.xml"
    # The checks are small, and most of their time goes to starting CUDA, so several can share a GPU.
    workers = min(8, len(os.sched_getaffinity(0)) // 2)
    parallel = [f"--numprocesses={workers}"] if workers > 1 else []
    junit = [f"--junitxml={results}", "--override-ini=junit_family=xunit1"]
    code = run("pytest", "--quiet", *junit, *parallel, *TESTS)
    rows = report.check_rows(results) if results.exists() else []
    return report.with_exit_code(rows, "pytest", code)


def figures(benchmark, path, arguments=()):
    path.unlink(missing_ok=True)
    code = run(f"benchmarks.{benchmark}", "--device=auto", f"--json={path}", *arguments)
    measured = json.loads(path.read_text()) if path.exists() else {"figures": []}
    rows = report.with_exit_code(report.figure_rows(measured["figures"]), benchmark, code)
    return measured.get("machine", ""), rows


def main():
    options, for_the_peers = parse()
    began = time.monotonic()
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-") as name:
        scratch = Path(name)
        wheels.install(scratch / "packages")
        paths = [wheels.ROOT, scratch / "packages", os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        rows = checks(scratch)
        # A rented machine may go back before the figures are done. A failed check does not cost them either.
        options.report.write_text(report.render(rows, "The figures were not finished."), encoding="utf-8")
        path = (options.json or scratch / "figures.json").resolve()
        machine, measured = figures("peers", path, for_the_peers)
        rows += measured
        if not for_the_peers:
            options.report.write_text(report.render(rows, "The fine-tunes did not finish."), encoding="utf-8")
            rows += figures("fine_tuning", path.with_stem(f"{path.stem}-fine-tuning"))[1]
    text = report.render(rows, f"{machine}\n\nIt took {time.monotonic() - began:.0f} s.".strip())
    options.report.write_text(text, encoding="utf-8")
    print(f"\n{text}\nWritten to {options.report}")
    return int(any(row.result == report.FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
