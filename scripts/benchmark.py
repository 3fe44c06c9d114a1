#!/usr/bin/env python3
"""Measures what sampling costs, beside other tools, and prints Markdown tables.

Usage: scripts/benchmark.py [SECTION]...
Sections: pause stops python threads jobs guard attach (the default), and churn, which takes ten minutes.

Run it on a quiet machine after `cargo build --release`. It needs cc, perf, eu-stack, py-spy,
nginx, wrk, redis-server and redis-benchmark. Rounds are interleaved; a cell is the median and the quartiles.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from lib.common import PROGRAMS, ROOT, SAMPLER, next_line, row, run, started, table

ROUNDS = int(os.environ.get("ROUNDS", "11"))
# As much as the perf engine copies.
PERF_STACK_BYTES = 60 << 10
RUN = [SAMPLER, "run", "-q", "-o", "out.folded"]
ATTACH = [SAMPLER, "attach", "-q", "-o", "out.folded"]
PERF = ["perf", "record", "-q", "-o", "perf.data", "-e", "cpu-clock"]
VARIANTS = {
    "sampler": [],
    "`--suspend always`": ["--suspend", "always"],
    "`--engine perf`": ["--engine", "perf"],
}


def build(name: str) -> str:
    source = ROOT / f"fixtures/workloads/cost/{name}.c"
    run("cc", "-O2", "-g", "-pthread", source, "-o", name)
    return f"./{name}"


def rounds(trials: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(ROUNDS):
        for name, trial in trials.items():
            results[name].append(trial())
    return results


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = quantiles(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def printed(*command: object) -> float:
    """The one number that stands on a line of its own in the output."""
    return next(float(it) for it in run(*command).split("\n") if it.replace(".", "").isdigit())


def status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def eu_stack_loop(gaps: str) -> float:
    """The share of time that would be lost at 1,000 Hz, a rate which it can't reach."""
    with started(gaps, 1) as target:
        time.sleep(0.25)
        for _ in range(10):
            run("eu-stack", "-q", "-p", target.pid)
        return float(next_line(target)) * 100


def pause() -> None:
    gaps = build("gaps")
    wrappers: dict[str, list[object]] = {
        "bare": [],
        "ptrace floor": [build("floor"), 1000],
        **{name: [*RUN, "-r", 1000, *options, "--"] for name, options in VARIANTS.items()},
        "`perf record`, fp": [*PERF, "-F", 1000, "-g", "--"],
        "`perf record`, dwarf": [*PERF, "-F", 1000, f"--call-graph=dwarf,{PERF_STACK_BYTES}", "--"],
    }
    trials = {name: partial(printed, *words, gaps, 0.5) for name, words in wrappers.items()}
    lost = rounds({**trials, "`eu-stack` in a loop": partial(eu_stack_loop, gaps)})
    bare = median(lost.pop("bare"))
    floor = median(lost["ptrace floor"]) - bare
    table("tool", "µs lost per sample", "× the floor")
    for name, shares in lost.items():
        extra = [share - bare for share in shares]
        row([name, spread([it * 1000 for it in extra], 1), spread([it / floor for it in extra])])
    ours, theirs = os.path.getsize("out.sampler"), os.path.getsize("perf.data")
    print(f"\nThe perf engine's capture has {ours} bytes, perf's {theirs}: {theirs / ours:.0f} ×.")


def stops() -> None:
    table("pause in µs", "median", "99th percentile", "longest")
    commands: dict[str, list[object]] = {
        "30 frames": [build("gaps"), 5],
        "`rustc -O`": ["rustc", "-O", PROGRAMS / "work.rs"],
    }
    for name, command in commands.items():
        run(*RUN, "--stats", "stats.json", "--", *command)
        stats = json.loads(Path("stats.json").read_text())
        row([name, *(f"{stats[f'pause_{it}_ns'] / 1000:.0f}" for it in ("median", "p99", "longest"))])


def python() -> None:
    wrappers: dict[str, list[object]] = {
        "bare": [],
        "sampler": [*RUN, "-r", 1000, "--"],
        "`py-spy record`": ["sh", "-c", 'py-spy record -r 1000 -o out.svg -- "$@"; true', "sh"],
    }
    command = [sys.executable, PROGRAMS / "gaps.py"]
    lost = rounds({name: partial(printed, *words, *command) for name, words in wrappers.items()})
    bare = median(lost.pop("bare"))
    table("tool, on Python", "µs lost per sample")
    for name, shares in lost.items():
        row([name, spread([(share - bare) * 1000 for share in shares], 1)])


def steady_state(crowd: str, idle: int, wakers: int, options: Sequence[str]) -> str:
    """The busy thread's stops give the rate that was really held."""
    with started(crowd, idle, wakers, 60) as target:
        next_line(target)
        with started(*ATTACH, "-p", target.pid, *options) as sampler:
            time.sleep(3)
            stops, cpu = status(target.pid, "voluntary_ctxt_switches"), cpu_seconds(sampler.pid)
            time.sleep(5)
            rate = (status(target.pid, "voluntary_ctxt_switches") - stops) / 5
            share = (cpu_seconds(sampler.pid) - cpu) / 5
            memory = status(sampler.pid, "VmHWM") / 1024
    return f"{share:.1%}, {memory:.0f} MB" + ("" if "perf" in options else f", {rate:.0f} Hz")


def threads() -> None:
    crowd = build("crowd")
    table("one busy thread, and", *VARIANTS)
    for idle, wakers in ((0, 0), (1000, 0), (950, 50), (10000, 0)):
        cells = [steady_state(crowd, idle, wakers, options) for options in VARIANTS.values()]
        row([f"{idle:,} idle, {wakers} waking", *cells])


def timed(command: str, *wrapper: object) -> float:
    script = f"a=$(date +%s%N); {command}; echo $(($(date +%s%N) - a))"
    return printed(*wrapper, "sh", "-c", script)


def redis(*wrapper: object) -> float:
    server: list[object] = ["redis-server", "--port", 0, "--unixsocket", "socket", "--save", ""]
    Path("socket").unlink(missing_ok=True)
    with started(*wrapper, *server):
        while not os.path.exists("socket"):
            time.sleep(0.05)
        return timed("redis-benchmark -s socket -t get,set -n 150000 >/dev/null")


def over_bare(trial: Callable[..., float], wrappers: Mapping[str, Sequence[object]]) -> list[str]:
    times = rounds({"bare": trial} | {name: partial(trial, *it) for name, it in wrappers.items()})
    bare = times.pop("bare")
    return [spread([a / b for a, b in zip(it, bare)]) for it in times.values()]


def jobs() -> None:
    run("cargo", "init", "--name", "work", "--vcs", "none")
    run("cargo", "add", "serde_json@1", "regex-syntax@0.8")
    run("cargo", "fetch")
    trials: dict[str, Callable[..., float]] = {
        "1,000 fork + exec": partial(timed, "for i in $(seq 1000); do /bin/true; done"),
        "redis-benchmark": redis,
        "`cargo build`": partial(timed, "rm -rf target; cargo build -q"),
    }
    wrappers = {name: [*RUN, *options, "--"] for name, options in VARIANTS.items()}
    wrappers["`perf record`, dwarf"] = [*PERF, "-F", "100", "--call-graph=dwarf", "--"]
    table("time, × bare", *wrappers)
    for job, trial in trials.items():
        row([job, *over_bare(trial, wrappers)])


def nginx(*wrapper: object) -> float:
    """Seconds for each request."""
    Path("nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} "
        "http { access_log off; server { listen 127.0.0.1:18473; return 200 hello; } }"
    )
    Path("nginx.pid").unlink(missing_ok=True)
    with started(*wrapper, "nginx", "-p", os.getcwd(), "-c", "nginx.conf", "-e", "stderr"):
        while not os.path.exists("nginx.pid"):
            time.sleep(0.05)
        report = run("wrk", "-t1", "-c16", "-d2s", "http://127.0.0.1:18473/")
    return 1 / float(report.split("Requests/sec:")[1].split()[0])


def guard() -> None:
    """What keeping stops out of transfers costs. BEFORE names a build to compare with."""
    trials: dict[str, Callable[..., float]] = {
        "`dd bs=1`": partial(timed, "dd if=/dev/zero of=/dev/null bs=1 count=1500000 status=none"),
        "redis-benchmark": redis,
        "nginx under wrk": nginx,
        "`tar` into `gzip -1`": partial(timed, "tar c -C /usr include | gzip -1 >/dev/null"),
    }
    wrappers = {"sampler": [*RUN, "--"]}
    if before := os.environ.get("BEFORE"):
        wrappers["before"] = [before, *RUN[1:], "--"]
    table("time, × bare", *wrappers)
    for job, trial in trials.items():
        row([job, *over_bare(trial, wrappers)])


def first_sample(pid: int) -> float:
    before, began = status(pid, "voluntary_ctxt_switches"), time.monotonic()
    with started(*ATTACH, "-p", pid):
        while status(pid, "voluntary_ctxt_switches") == before:
            time.sleep(0.001)
        return (time.monotonic() - began) * 1000


def attach() -> None:
    with started(build("crowd"), 1000, 0, 600) as target:
        next_line(target)
        times = [first_sample(target.pid) for _ in range(ROUNDS)]
    print(f"\nFrom `attach` to the first stop, with 1,000 threads: {spread(times, 0)} ms.")


def churn() -> None:
    table("minutes of fork + exec", "resident MB", "open files")
    with started(*RUN, "--", "sh", "-c", "while :; do /bin/true; sleep 0.001; done") as sampler:
        for minute in range(1, 11):
            time.sleep(60)
            files = len(os.listdir(f"/proc/{sampler.pid}/fd"))
            row([str(minute), f"{status(sampler.pid, 'VmRSS') / 1024:.1f}", str(files)])


def main() -> None:
    sections = {it.__name__: it for it in (pause, stops, python, threads, jobs, guard, attach, churn)}
    chosen = sys.argv[1:] or [name for name in sections if name != "churn"]
    if not set(chosen) <= set(sections):
        raise SystemExit(__doc__)
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            sections[name]()


main()
