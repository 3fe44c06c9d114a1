#!/usr/bin/env python3
"""Tries each part on about ten times its usual load, under a cap on time and memory, and prints a table.

Usage: scripts/stress.py [WORD]...    run the rows whose names hold a WORD (default: all)

Run it after `cargo build --release`. It needs java, node, ruby, php and go, and 20,000 descriptors.
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lib.common import PROGRAMS, ROOT, SAMPLER, next_line, row, run, started, table

MOST_SECONDS = 60
MOST_BYTES = 2 << 30
WORKLOADS = ROOT / "fixtures/workloads"
OUTPUTS = ["-o", "out.html", "-o", "out.svg", "-o", "out.txt"]
NODE = """
const steps = Array.from({length: 1e5}, (_, n) => eval(`(function step${n}() { let s = 0; while (s < 2e3) s++ })`));
process.stdout.write("ready\\n", () => { for (;;) steps.forEach(step => step()) });
"""
RUBY = "2000.times { Thread.new { loop { 100_000.times {} } } }; puts :ready; $stdout.flush; sleep"
PHP = 'function down($n) { if ($n) down($n - 1); echo "ready\\n"; while (true); } down(100000);'


def measured(*arguments: object) -> str:
    """The time and the peak memory of one command of the sampler, which must succeed."""
    caps = ["prlimit", f"--data={MOST_BYTES}", "timeout", "-sKILL", str(MOST_SECONDS)]
    began = time.monotonic()
    with open("said", "w") as said:
        command = [*caps, SAMPLER, *map(str, arguments)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=said, stderr=said).pid, 0)
    if status:
        raise SystemExit(f"{arguments} ended with status {status}: {Path('said').read_text()[-500:]}")
    return f"{time.monotonic() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def target(*command: object) -> list[str]:
    with started(*command) as process:
        if not next_line(process):
            raise SystemExit(f"{command} did not start")
        time.sleep(1)
        live = [measured("dump", "-p", process.pid), measured("attach", "-p", process.pid, "-d", 5)]
    return [*live, measured("report", "flamegraph.sampler", "--blame", *OUTPUTS)]


def crowd(kind: str, count: int) -> Callable[[], list[str]]:
    return partial(target, sys.executable, PROGRAMS / "crowds.py", kind, count)


def goroutines() -> list[str]:
    run("go", "build", WORKLOADS / "go/parked.go")
    return target("./parked", 1_000_000)


def write_folded(path: str, count: int) -> None:
    """Stacks of 20 frames, nearly all different."""
    draw = random.Random(path)
    with open(path, "w") as file:
        for _ in range(count):
            frames = (f"f{depth}_{draw.randrange(2 if depth < 16 else 1000)}" for depth in range(20))
            print(";".join(frames), draw.randrange(1, 9), file=file)


def folded() -> list[str]:
    write_folded("in.folded", 1_000_000)
    return ["", "", measured("report", "in.folded", *OUTPUTS)]


def diff() -> list[str]:
    sides = ("before", "after")
    for side in sides:
        os.mkdir(side)
        for number in range(50):
            write_folded(f"{side}/{number}.folded", 5000)
    return ["", "", measured("diff", *sides, "--fail-above", "50%", *OUTPUTS)]


def main() -> None:
    rows: dict[str, Callable[[], list[str]]] = {
        "5,000 Python threads": partial(target, sys.executable, WORKLOADS / "python/crowd.py", 5000),
        "200,000 asyncio tasks": crowd("tasks", 200_000),
        "100,000 Python functions": crowd("functions", 100_000),
        "100,000 frames of Python": crowd("frames", 100_000),
        "5,000 Java threads at one monitor": partial(target, "java", PROGRAMS / "Crowd.java", 5000),
        "100,000 JavaScript functions": partial(target, "node", "-e", NODE),
        "2,000 Ruby threads that want the GVL": partial(target, "ruby", "-e", RUBY),
        "100,000 frames of PHP": partial(target, "php", "-r", PHP),
        "a million goroutines": goroutines,
        "5,000 threads at one file lock": crowd("file_lock", 5000),
        "5,000 connections, with a thread at each end": crowd("connections", 5000),
        "a deadlock of 1,000 processes": crowd("deadlock", 1000),
        "a million different folded stacks": folded,
        "`diff` of 50 runs a side, with 5,000 stacks each": diff,
    }
    table("load", "`dump`", "`attach -d 5s`", "the page, the SVG and text")
    for name, trial in rows.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                row([name, *trial()])


main()
