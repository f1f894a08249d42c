"""A pytest plugin that leaves out the slow tests, and ends a run by naming all that did not run."""

import os
from collections import Counter

import pytest

# Whole parts that could not even be collected. A conftest adds to this.
ABSENT_PARTS = []

_left_out = Counter()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the tests marked slow too")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    if config.option.all:
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    items[:] = [item for item in items if not item.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=slow)
    _left_out.update(item.get_closest_marker("slow").args[0] for item in slow)
    if hasattr(config, "workeroutput"):  # Under pytest-xdist only the workers collect.
        config.workeroutput["left_out"] = dict(_left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _left_out.clear()  # Every worker has collected the same tests.
    _left_out.update(getattr(node, "workeroutput", {}).get("left_out", {}))


def _lines(skipped_reports):
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped_reports)
    yield from ABSENT_PARTS
    for reason, count in reasons.most_common():
        yield f"{count} skipped: {reason}"
    for part, count in _left_out.most_common():
        yield f"{count} left for --all: {part}"


def pytest_terminal_summary(terminalreporter):
    lines = list(_lines(terminalreporter.stats.get("skipped", [])))
    # tools/run.py starts several runs, and prints their lines together at its end.
    if path := os.environ.get("LAZYGGUF_NOT_RUN_FILE"):
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
    elif lines:
        terminalreporter.section("did not run")
        for line in lines:
            terminalreporter.write_line(line)
