"""One Markdown table from pytest's results and the benchmark's figures."""

from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED, MEASURED = "passed", "FAILED", "skipped", "measured"
DETAIL_LENGTH = 160


class Row(NamedTuple):
    name: str
    result: str
    detail: str


def check_rows(junit_file):
    """A row for each test. What a test gave to ``record_property`` is its detail."""
    rows = []
    for test in ElementTree.parse(junit_file).iter("testcase"):
        function, bracket, case = test.get("name").removeprefix("test_").partition("[")
        name = f"{function.replace('_', ' ')} {bracket}{case}".strip()
        if problems := [*test.iter("failure"), *test.iter("error")]:
            # The cause of a rank's failure is the last line of its traceback.
            lines = problems[0].get("message", "").strip().splitlines() or [""]
            is_traceback = any("Traceback" in line for line in lines)
            rows.append(Row(name, FAILED, lines[-1 if is_traceback else 0].strip()))
        elif (skipped := test.find("skipped")) is not None:
            rows.append(Row(name, SKIPPED, skipped.get("message", "")))
        else:
            values = (f"{value.get('name')}: {value.get('value')}" for value in test.iter("property"))
            rows.append(Row(name, PASSED, "; ".join(values)))
    return rows


def figure_rows(figures):
    rows = []
    for figure in figures:
        name = f"{figure['work']}, against {figure['peer']}"
        if figure["skipped"]:
            rows.append(Row(name, SKIPPED, figure["skipped"]))
        else:
            rows.append(Row(name, MEASURED, " ".join(figure["summary"].split())))
    return rows


def with_exit_code(rows, program, code):
    """``rows``, and one more if ``program`` failed in a way that none of them shows, such as a crash."""
    if code and all(row.result != FAILED for row in rows):
        return [*rows, Row(program, FAILED, f"it ended with exit code {code}: see its output")]
    return rows


def render(rows, note):
    table = [Row("Check or figure", "Result", "Detail")]
    table += [Row(*(cell[:DETAIL_LENGTH].replace("|", r"\|") for cell in row)) for row in rows]
    name_width, result_width = (max(len(row[column]) for row in table) for column in (0, 1))
    table.insert(1, Row("-" * name_width, "-" * result_width, "---"))
    lines = [f"| {row.name:<{name_width}} | {row.result:<{result_width}} | {row.detail} |" for row in table]
    counts = ", ".join(f"{count} {result}" for result, count in Counter(row.result for row in rows).items())
    return "\n".join([*lines, "", f"{counts}.", "", note, ""])
