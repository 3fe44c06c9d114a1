#!/usr/bin/env python3
"""Prints the shares of whole stacks and of named frames on real programs, beside perf's.

Run it after `cargo build --release`. It needs perf, rustc, g++, openssl, node, java and go.
Only running time counts, since perf sees no other, and only frames in user space.
"""

import contextlib
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lib.common import PROGRAMS, SAMPLER, row, run, table

JAVA_MAP = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit"]
COMMANDS: dict[str, list[object]] = {
    "`rustc -O`": ["rustc", "-O", PROGRAMS / "work.rs", "-o", "rust"],
    "`g++ -O2`": ["g++", "-O2", "-c", PROGRAMS / "work.cpp"],
    "`openssl speed rsa2048`": ["openssl", "speed", "-seconds", 2, "rsa2048"],
    "Python": [sys.executable, PROGRAMS / "work.py"],
    "Node, with a map": ["node", "--perf-basic-prof", PROGRAMS / "work.js"],
    "Java, with a map and frame pointers": ["java", "-XX:+PreserveFramePointer", *JAVA_MAP, "Work"],
    "Java, no flags": ["java", "Work"],
    "Go, stripped": ["./go"],
}
# perf doesn't say why a stack ends, so any of these functions counts as its root.
ROOTS = re.compile(r"_start$|__libc_start|start_thread|clone3?$|runtime\.(goexit|m[sc]|rt0)")

# Whether it is whole, whether each frame has a name, and its weight.
Stack = tuple[bool, list[bool], int]


def ours(command: list[object], engine: str) -> Iterable[Stack]:
    view = ["--mode", "cpu", "--group-by", "none", "--no-inline", "-o", "out.folded"]
    run(SAMPLER, "run", "-r", 500, "--max-depth", 2000, "--engine", engine, *view, "--", *command)
    for line in Path("out.folded").read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        frames = stack.split(";")
        code = [it for it in frames if not re.fullmatch(r"\[[^+]*\]|.*_\[k\]", it)]
        is_whole = not frames[0].startswith(("[unwind error", "[truncated"))
        if frames != ["[kernel]"]:
            yield is_whole, [not re.search(r"\+0x|^\[|JIT", it) for it in code], int(count)


def perfs(command: list[object]) -> Iterable[Stack]:
    run(
        "perf",
        "record",
        "-q",
        "-o",
        "perf.data",
        "-e",
        "cpu-clock:u",
        "-F",
        500,
        "--call-graph=dwarf",
        *command,
    )
    script = run("perf", "script", "-i", "perf.data", "-F", "ip,sym", "--no-inline", "--max-stack", 2000)
    for sample in filter(str.strip, script.split("\n\n")):
        frames = [line.split(None, 1) for line in sample.strip().splitlines()]
        names = [frame[-1] for frame in frames if frame[0] != "f" * 16]
        yield any(map(ROOTS.search, names)), [name != "[unknown]" for name in names], 1


def shares(stacks: Iterable[Stack]) -> str:
    total = whole = frames = named = 0
    for is_whole, names, weight in stacks:
        total, whole = total + weight, whole + weight * is_whole
        frames, named = frames + weight * len(names), named + weight * sum(names)
    return f"{whole / max(total, 1):.1%}, {named / max(frames, 1):.0%}"


def main() -> None:
    run("go", "build", "-ldflags=-s -w", "-o", "go", PROGRAMS / "work.go")
    run("javac", "-d", ".", PROGRAMS / "Work.java")
    table("whole stacks, named frames", "sampler", "`--engine perf`", "`perf record`, dwarf")
    for name, command in COMMANDS.items():
        row([name, *map(shares, (ours(command, "ptrace"), ours(command, "perf"), perfs(command)))])


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    main()
