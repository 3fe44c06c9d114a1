#!/usr/bin/env python3
"""Measures what sampling costs, beside other tools, and prints Markdown tables.

Usage: scripts/benchmark.py [SECTION]...
Sections: pause stops python pandas vms threads sleepers jobs cargo guard attach (the default), and churn, which
takes ten minutes.

Run it on a quiet machine after `cargo build --release`. It needs cc, perf, eu-stack, py-spy, pandas, java, node,
nginx, wrk, redis-server and redis-benchmark. Rounds are interleaved; a cell is the median and the quartiles.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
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
TOOLS: dict[str, list[str]] = {
    "sampler": [*RUN, "--"],
    "`--engine perf`": [*RUN, "--engine", "perf", "--"],
    "`perf record`, dwarf": [*PERF, "-F", "100", "--call-graph=dwarf", "--"],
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
        "16 running threads": [build("spinners"), 16, 10],
    }
    for name, command in commands.items():
        run(*RUN, "--stats", "stats.json", "--", *command)
        stats = json.loads(Path("stats.json").read_text())
        row([name, *(f"{stats[f'pause_{it}_ns'] / 1000:.0f}" for it in ("median", "p99", "longest"))])


def python() -> None:
    spy: list[object] = ["sh", "-c", 'py-spy record -r 1000 -o out.svg -- "$@"; true', "sh"]
    ours: list[object] = [*RUN, "-r", 1000, "--"]
    script, native = [sys.executable, PROGRAMS / "gaps.py"], [build("gaps"), 1]
    commands = {
        "bare": script,
        "bare native": native,
        "sampler, on Python": [*ours, *script],
        "sampler, on C": [*ours, *native],
        "`py-spy record`": [*spy, *script],
    }
    lost = rounds({name: partial(printed, *words) for name, words in commands.items()})
    bare, bare_native = median(lost.pop("bare")), median(lost.pop("bare native"))
    table("at 30 frames", "µs lost per sample")
    for name, shares in lost.items():
        floor = bare_native if name.endswith("C") else bare
        row([name, spread([(share - floor) * 1000 for share in shares], 1)])
    table("200 idle threads", "sampler's CPU", "stops")
    crowds: dict[str, list[object]] = {
        "Python": [sys.executable, ROOT / "fixtures/workloads/python/crowd.py", 200],
        "C": [build("crowd"), 200, 0, 60],
    }
    for name, crowd in crowds.items():
        row([name, *idle_cost(crowd)])


def vms() -> None:
    run("javac", "-d", ".", PROGRAMS / "Gaps.java")
    commands: dict[str, list[object]] = {
        "C": [build("gaps"), 1],
        "Java": ["java", "Gaps"],
        "Node": ["node", PROGRAMS / "gaps.js"],
        "Ruby": ["ruby", PROGRAMS / "gaps.rb"],
        "PHP": ["php", PROGRAMS / "gaps.php"],
    }
    trials = {name: partial(printed, *RUN, "-r", 1000, "--", *it) for name, it in commands.items()}
    lost = rounds(trials | {f"bare {name}": partial(printed, *it) for name, it in commands.items()})
    table("at 30 frames", "µs lost per sample")
    for name in commands:
        row([name, spread([(share - median(lost[f"bare {name}"])) * 1000 for share in lost[name]], 1)])


def idle_cost(command: Sequence[object]) -> list[str]:
    """Only blocked threads are sampled, so a busy one costs no stop."""
    with started(*command) as target:
        next_line(target)
        with started(*ATTACH, "-p", target.pid, "--mode", "blocked", "--stats", "stats.json") as sampler:
            time.sleep(2)
            cpu = cpu_seconds(sampler.pid)
            time.sleep(10)
            share = (cpu_seconds(sampler.pid) - cpu) / 10
            sampler.terminate()
            sampler.wait()
    return [f"{share:.2%}", str(json.loads(Path("stats.json").read_text())["stops"])]


def python_shares(file: str) -> dict[str, float]:
    """Of the stacks with Python frames, the share that each function of a file is in."""
    totals: Counter[str] = Counter()
    for line in Path(file).read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        # py-spy gives no class, and more of the path.
        found = re.findall(r"([\w<>]+) \((?:[^;()]*/)?(\w+\.py)\)", stack)
        for name in {f"{function} ({source})" for function, source in found} | ({""} if found else set()):
            totals[name] += int(count)
    return {name: total / totals[""] for name, total in totals.items()}


def pandas() -> None:
    command = [sys.executable, PROGRAMS / "tables.py"]
    whole, stacks = 0, 0
    for _ in range(ROUNDS):
        run(*RUN, "--frames", "mixed", "--", *command)
        lines = [it.rsplit(" ", 1) for it in Path("out.folded").read_text().splitlines()]
        counts = [(stack, int(count)) for stack, count in lines if "blas_thread" not in stack]
        stacks += sum(count for _, count in counts)
        whole += sum(count for stack, count in counts if not re.search(r"\[(unwind error|truncated)", stack))
        run("sh", "-c", 'py-spy record --idle --nolineno -f raw -o spied -- "$@"; true', "sh", *command)
        run("sh", "-c", "cat out.folded >>ours; (cat spied; echo) | grep . >>theirs")
    ours, theirs = python_shares("ours"), python_shares("theirs")
    gap, name = max((abs(ours.get(it, 0) - theirs.get(it, 0)), it) for it in ours | theirs)
    print(f"\npandas: {whole / stacks:.2%} of {stacks} stacks are whole.")
    print(f"The largest difference from `py-spy --idle` is {gap * 100:.1f} points, for {name}.")


def steady_state(target: int, *tool: object) -> tuple[float, float]:
    """Its share of a core, and its peak memory in MB."""
    with started(*tool) as sampler:
        time.sleep(3)
        cpu = cpu_seconds(sampler.pid)
        time.sleep(3)
        result = (cpu_seconds(sampler.pid) - cpu) / 3, status(sampler.pid, "VmHWM") / 1024
        sampler.terminate()
        sampler.wait()
    while status(target, "TracerPid"):
        time.sleep(0.01)
    return result


def threads() -> None:
    crowd, watch = build("crowd"), build("watch")
    workloads: dict[str, list[object]] = {
        "nothing else": [crowd, 0, 0],
        "1,000 idle threads": [crowd, 1000, 0],
        "950 idle, and 50 that wake ten times a second": [crowd, 950, 50],
        "10,000 idle threads": [crowd, 10000, 0],
        "1,000 idle processes": [build("brood"), 1000],
    }
    table("one busy thread, and", "share of a core", "× the floor", "memory", "`--engine perf`")
    for name, workload in workloads.items():
        with started(*workload, 600) as target:
            next_line(target)
            attach = [*ATTACH, "-p", target.pid]
            tools = [[watch, target.pid], attach, [*attach, "--engine", "perf"]]
            trials = [[steady_state(target.pid, *tool) for tool in tools] for _ in range(3)]
        ours, perf = (median(it[tool][0] for it in trials) for tool in (1, 2))
        ratio = median(it[1][0] / it[0][0] for it in trials)
        row([name, f"{ours:.1%}", f"{ratio:.1f}", f"{trials[0][1][1]:.0f} MB", f"{perf:.1%}"])


def sleepers() -> None:
    """Whether time is counted rightly where threads are looked at in turn."""
    rota = build("rota")
    workloads: dict[str, list[object]] = {
        "500 processes, 30 ms every 20 s": ["processes", 500, 20000, 30000],
        "3,000 threads, 30 ms every 100 s": ["threads", 3000, 100000, 30000],
        "300 processes, 1 ms every 0.5 s": ["processes", 300, 500, 1000],
        "500 threads, 1 ms every 0.5 s": ["threads", 500, 500, 1000],
        "4,000 threads that wake twice a second": ["threads", 4000, 500, 0],
    }
    table("workers", "running time, × the kernel's", "of it with a stack", "ticks missed", "sampler's CPU")
    for name, workload in workloads.items():
        truth = printed(*RUN, "--stats", "stats.json", "--", rota, *workload, 20)
        stats = json.loads(Path("stats.json").read_text())
        # The workers' own count leaves out their exits.
        folded = run(SAMPLER, "report", "out.sampler", "--mode", "cpu", "--to", 22, "-o", "-")
        lines = [it.rsplit(" ", 1) for it in folded.splitlines() if "worker" in it or "[unwind error" in it]
        total, whole = (sum(int(count) for stack, count in lines if it in stack) for it in ("", "worker"))
        missed = stats["missed_ticks"] / (stats["missed_ticks"] + stats["ticks"])
        cpu = stats["sampler_cpu_ns"] / stats["duration_ns"]
        row([name, f"{total / 100 / truth:.2f}", f"{whole / total:.0%}", f"{missed:.0%}", f"{cpu:.0%}"])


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


def cargo_build(*wrapper: object) -> tuple[float, float]:
    """Its seconds, and the wrapper's CPU time over its own. That ratio is free of the host's noise."""
    run("rm", "-rf", "target")
    script = (
        "a=$(date +%s%N); cargo build -q; echo $(($(date +%s%N) - a)); cat /proc/$$/stat /proc/$PPID/stat"
    )
    nanoseconds, shell, parent = (it.split() for it in run(*wrapper, "sh", "-c", script).splitlines()[:3])
    return int(nanoseconds[0]) / 1e9, sum(map(int, parent[13:15])) / sum(map(int, shell[15:17]))


def jobs() -> None:
    trials: dict[str, Callable[..., float]] = {
        "1,000 fork + exec": partial(timed, "for i in $(seq 1000); do /bin/true; done"),
        "3,000 threads started and joined": partial(lambda *it: printed(*it[1:], it[0]), build("relay")),
        "redis-benchmark": redis,
    }
    wrappers = {"a tracer that does nothing": [build("follow")], **TOOLS}
    table("time, × bare", *wrappers)
    for job, trial in trials.items():
        row([job, *over_bare(trial, wrappers)])


def cargo() -> None:
    run("cargo", "init", "--name", "work", "--vcs", "none")
    run("cargo", "add", "serde_json@1", "regex-syntax@0.8")
    run("cargo", "fetch")
    trials = [{name: cargo_build(*it) for name, it in {"bare": [], **TOOLS}.items()} for _ in range(ROUNDS)]
    table("`cargo build`", "time, × bare", "the tool's CPU time, in % of the job's")
    for name in TOOLS:
        times = [it[name][0] / it["bare"][0] for it in trials]
        row([name, spread(times), spread([it[name][1] * 100 for it in trials], 1)])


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
    every = (pause, stops, python, pandas, vms, threads, sleepers, jobs, cargo, guard, attach, churn)
    sections = {it.__name__: it for it in every}
    chosen = sys.argv[1:] or [name for name in sections if name != "churn"]
    if not set(chosen) <= set(sections):
        raise SystemExit(__doc__)
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            sections[name]()


main()
