#!/usr/bin/env python3
"""Measures how often `diff --fail-above 5%` is right, on part of CPython's test suite.

Usage: scripts/measure_gate.py [PLANTED_PERCENT]

Needs Debian's python3 and libpython3.11-testsuite, and a quiet machine. It takes about ten minutes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from lib.common import PROGRAMS, SAMPLER, row, run, table

RUNS = 5
TRIALS = 20
MODES = ["wall", "oncpu"]


def record(path: str, rounds: int) -> None:
    run(SAMPLER, "run", "-o", path, "--", "/usr/bin/python3", PROGRAMS / "suite.py", rounds)


def diff(before: str, after: str, mode: str) -> Any:
    command = [SAMPLER, "diff", before, after, "--mode", mode, "--fail-above", "5%", "-f", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def record_in_turn(rounds_by_folder: dict[str, int]) -> None:
    for number in range(RUNS):
        for folder, rounds in rounds_by_folder.items():
            Path(folder).mkdir(exist_ok=True)
            record(f"{folder}/{number}.sampler", rounds)


def rounds_to_plant(share: float) -> int:
    guess = 20_000
    record_in_turn({"plain": 0, "guess": guess})
    result = diff("plain", "guess", "wall")
    planted = next(it["after"] for it in result["changes"] if it["function"].startswith("audit "))
    return int(guess * share * (result["after"]["seconds"] - planted) / planted)


def main() -> None:
    trials, rounds = TRIALS, rounds_to_plant(float(sys.argv[1]) / 100 if sys.argv[1:] else 0.2)
    results: dict[tuple[str, str], list[Any]] = {
        (mode, side): [] for mode in MODES for side in ("same", "slower")
    }
    for _ in range(trials):
        record_in_turn({"before": 0, "same": 0, "slower": rounds})
        for (mode, side), found in results.items():
            found.append(diff("before", side, mode))
    table("mode", "a run", "its spread", "same code fails", "planted", "caught", "named first", "noise")
    for mode in MODES:
        same, slower = results[mode, "same"], results[mode, "slower"]
        caught = [it for it in slower if it["failed"]]
        named = [it for it in slower if it["changes"][0]["function"].startswith("audit ")]
        seconds = statistics.mean(it["before"]["seconds"] for it in same)
        row(
            [
                f"`{mode}`",
                f"{seconds:.2f} s",
                f"{statistics.median(it['before']['spread'] for it in same) / seconds:.1%}",
                f"{sum(it['failed'] for it in same)} of {trials}",
                f"{statistics.mean(it['growth'] for it in slower) / seconds:+.0%}",
                f"{len(caught)} of {trials}",
                f"{len(named)} of {trials}",
                f"{statistics.median(it['noise'] for it in same) / seconds:.1%}",
            ]
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
