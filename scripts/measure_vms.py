#!/usr/bin/env python3
"""Compares the sampler with V8's and HotSpot's own profilers, on tsc and javac, and times a dump of Go.
It also counts the whole stacks of rdoc and phpcs.

Run it after `cargo build --release`. It needs node, npm, a JDK, go, ruby and php-codesniffer.
"""

import contextlib
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from lib.common import ROOT, SAMPLER, next_line, row, run, started, table

METHOD = """  Map<String, List<Integer>> m{0}(List<T> all) {{
    return all.stream().filter(it -> it.hashCode() > {0}).collect(
      Collectors.groupingBy(it -> it + "{0}", Collectors.mapping(it -> it.toString().length(), Collectors.toList())));
  }}
"""
ANY_STATUS = ["sh", "-c", '"$@"; true', "sh"]
JAVA_FRAME = r"[a-z]\w*(?:\.[\w$<>]+){2,}"

# The functions of a running thread's stack, outermost first, and its weight.
Stack = tuple[list[str], int]


def record(*command: object) -> list[Stack]:
    """Both profilers watch the same run."""
    run(SAMPLER, "run", "--mode", "cpu", "--frames", "mixed", "-o", "out.folded", "--", *ANY_STATUS, *command)
    lines = (it.rsplit(" ", 1) for it in Path("out.folded").read_text().splitlines())
    return [(stack.split(";"), int(count)) for stack, count in lines]


def shares(stacks: Iterable[Stack]) -> dict[str, float]:
    own: Counter[str] = Counter()
    for functions, weight in stacks:
        if functions:
            own[functions[-1]] += weight
    return {name: weight / own.total() for name, weight in own.items()}


def whole(stacks: list[Stack]) -> float:
    broken = sum(
        it[1] for it in stacks if any(frame.startswith(("[unwind", "[truncated")) for frame in it[0])
    )
    return 1 - broken / sum(it[1] for it in stacks)


def report(name: str, all_stacks: list[Stack], ours: Iterable[Stack], theirs: Iterable[Stack]) -> None:
    frames = sum(len(stack) * weight for stack, weight in all_stacks)
    nameless = sum(stack.count("[jit]") * weight for stack, weight in all_stacks)
    left, right = shares(ours), shares(theirs)
    hottest = sorted(right, key=right.__getitem__)[-10:]
    gap = max(abs(left.get(it, 0) - right[it]) for it in hottest)
    row([name, f"{whole(all_stacks):.1%}", f"{1 - nameless / frames:.2%}", f"{gap * 100:.1f}"])


def cpu_profile(path: str) -> Iterator[Stack]:
    for node in json.loads(Path(path).read_text())["nodes"]:
        frame = node["callFrame"]
        if frame["url"]:
            yield [frame["functionName"] or "<anonymous>"], node["hitCount"]


def tsc() -> None:
    run("npm", "install", "--silent", "--prefix", ".", "typescript@5", "@types/node@20")
    library = Path("node_modules/typescript/lib")
    checking = ["--noEmit", "--allowJs", "--target", "es2020", library / "_tsserver.js"]
    stacks = record("node", "--cpu-prof", "--cpu-prof-name=theirs.json", library / "tsc.js", *checking)

    def functions(stack: list[str]) -> list[str]:
        is_collecting = any("CollectGarbage" in it for it in stack)
        found = (re.match(r"(?:\w+\.)?([\w$<>]+) \(.*\)$", it) for it in stack)
        return [it[1] for it in found if it and not is_collecting]

    report("`tsc`", stacks, ((functions(it), weight) for it, weight in stacks), cpu_profile("theirs.json"))


def javac() -> None:
    for number in range(300):
        head = f"import java.util.*;\nimport java.util.stream.*;\nclass C{number}<T> {{\n"
        Path(f"C{number}.java").write_text(head + "".join(map(METHOD.format, range(10))) + "}")
    recorder = "-J-XX:StartFlightRecording=filename=theirs.jfr,settings=profile"
    stacks = record("javac", recorder, "-d", "classes", *Path().glob("*.java"))
    events = run("jfr", "print", "--stack-depth", 1, "--events", "jdk.ExecutionSample", "theirs.jfr")
    theirs = (([it], 1) for it in re.findall(rf"stackTrace = \[\s+({JAVA_FRAME})", events))
    # Flight Recorder samples only threads that are in Java code.
    report("`javac`", stacks, (it for it in stacks if re.fullmatch(JAVA_FRAME, it[0][-1])), theirs)


def scripts() -> None:
    rdoc: list[object] = [
        shutil.which("rdoc"),
        "--quiet",
        "--force-output",
        "--op",
        "pages",
        *Path("/usr/lib/ruby").glob("*/rdoc"),
    ]
    phpcs = [shutil.which("phpcs"), "-q", "--standard=PSR12", "/usr/share/php/PHP/CodeSniffer/src"]
    commands: dict[str, list[object]] = {
        "`rdoc`": ["ruby", *rdoc],
        "`rdoc`, with YJIT": ["ruby", "--yjit", *rdoc],
        "`phpcs`": ["php", *phpcs],
    }
    for name, command in commands.items():
        shutil.rmtree("pages", ignore_errors=True)
        row([name, f"{whole(record(*command)):.1%}", "", ""])


def goroutines() -> None:
    run("go", "build", "-ldflags=-s -w", ROOT / "fixtures/workloads/go/parked.go")
    with started("./parked", 100_000) as target:
        next_line(target)
        began = time.monotonic()
        run(SAMPLER, "dump", "--pid", target.pid)
        print(f"\nA dump of 100,000 goroutines takes {time.monotonic() - began:.2f} s.")


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    table("running time", "whole stacks", "named frames", "largest difference, in points")
    tsc()
    javac()
    scripts()
    goroutines()
