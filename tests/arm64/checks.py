"""What must hold on arm64. scripts/test-arm64 runs this. Emulation is slow, so few counts are exact."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from guest import Guest, Stacks

CAPTURES = Path(__file__).resolve().parents[2] / "fixtures/captures"
WAITS = ["timed_waits", "busy_event_loop", "ignored_signals", "handled_signals"]
LIFECYCLE = ["job_control", "rt_signals", "own_sigtrap", "thread_storm", "fork_storm"]
LIFECYCLE += ["exec_from_thread", "leader_exits_first", "slow_vfork"]
TRANSFERS = ["big_writes", "big_reads", "uring_wait", "idle_while_forking"]
FAST = "-r 500"
PYTHON = "/usr/bin/python3.11"
PERF = "--engine perf"

Check = Callable[[Guest], object]


def has_authentication(guest: Guest, expected: bool) -> None:
    assert ("paca" in guest.output("cat /proc/cpuinfo")) == expected


def no_skipped_frames(guest: Guest, variant: str, options: str = "") -> str:
    """Prologues, leaves, PLT stubs and the vdso."""
    chain = ["main", "drive", "outer", "middle", "inner"]
    stacks, _ = guest.record(f"/{variant}/tiny_calls", f"{FAST} {options}")

    def is_wrong(frames: list[str]) -> bool:
        seen = [frame for frame in frames if frame in chain]
        is_rooted = frames[1] == "_start" and seen == chain[: len(seen)]
        skips = "strlen" in frames[-1] and "middle" not in seen
        # The loader's lazy binding is a known gap, which is marked.
        is_broken = frames[1].startswith("[unwind error") and not any("ld-linux" in it for it in frames)
        return skips or (not is_rooted and (bool(seen) or is_broken))

    wrong = [row for row in stacks.rows if is_wrong(row[0])]
    assert stacks.count(*chain[:4]) > 100, stacks.text
    assert stacks.weight(is_wrong) <= stacks.count() / 200, wrong
    return f"{stacks.weight(is_wrong)} wrong of {stacks.count()}"


def vdso(guest: Guest, variant: str) -> None:
    stacks, _ = guest.record(f"/{variant}/tiny_calls", FAST)
    inside = stacks.count("__kernel_clock_gettime")
    assert 0 < inside == stacks.count("_start", "main", "drive", "__kernel_clock_gettime"), stacks.text


def signal_frames(guest: Guest, variant: str, options: str = "") -> None:
    stacks, _ = guest.record(f"/{variant}/handler", options)
    whole = stacks.count("_start", "main", "interrupted", "on_signal", "in_handler")
    # A perf sample holds one stack, and half of the time is spent on another.
    needed = stacks.count("in_handler") / (4 if options == PERF else 1)
    assert whole >= max(needed, 20), stacks.text


def shares(guest: Guest, command: str, options: str = "") -> str:
    stacks, printed = guest.record(command, options)
    truth = {name: float(share) for name, share in re.findall(r"share (\S+) (\S+)", printed)}
    total = sum(stacks.count("_start", "main", name) for name in truth)
    assert total > 0.7 * stacks.count(), stacks.text
    error = max(abs(stacks.count("main", name) / total - share) for name, share in truth.items())
    assert error < 0.15, printed + stacks.text
    return f"error {error:.3f}"


def large_frames(guest: Guest, variant: str) -> None:
    for depth, size in (500, 64), (8, 256 << 10):
        stacks, _ = guest.record(f"/{variant}/deep {depth} {size}", "--max-depth 1024")
        assert stacks.count("_start", "main", *["descend"] * depth, "bottom") > 50, stacks.text[:2000]


def awkward(guest: Guest, variant: str) -> None:
    for kind, *callers in (
        ("realigned", "_start", "main", "realigned"),
        ("own_stack", "on_own_stack"),
        ("coroutine", "in_coroutine"),
        ("no_table", "_start", "main", "no_table"),
        ("jit", "_start", "main", "jit", "compiled"),
    ):
        stacks, _ = guest.record(f"/{variant}/awkward {kind}")
        assert 0 < stacks.count("inside") == stacks.count(*callers, "inside"), stacks.text


def go(guest: Guest, options: str) -> str:
    stacks, _ = guest.record("work-go", options)
    broken = [row for row in stacks.rows if row[0][1].startswith("[unwind error")]
    # Before Go 1.21, a switch to the system stack keeps no frame pointer to go back by.
    broken = [row for row in broken if row[0][2:3] != ["runtime.systemstack"]]
    if options == PERF:
        # Without a stop, a blocked leaf's caller and a second stack are out of reach.
        broken = [row for row in broken if not re.search("without a stop|outran the copy", row[0][1])]
    periods = sum(count for _, count in broken)
    assert stacks.count("runtime.goexit", "main.encode") > 50 and periods < stacks.count() / 20, broken
    return f"{periods} broken of {stacks.count()}"


def family(guest: Guest, variant: str) -> None:
    stacks, _ = guest.record(f"/{variant}/family")
    for frames in ["main", "in_parent"], ["named-worker", "in_thread"], ["in_child"], ["main", "after_exec"]:
        assert stacks.count(*frames) > 25, stacks.text


def attach(guest: Guest, variant: str, limit: str = "") -> None:
    pid = guest.output(f"/{variant}/crowd 5 0 100 >ready & echo $!").strip()
    try:
        guest.output("until grep -q ready ready; do sleep 1; done; : >ready")
        stacks = Stacks(guest.output(f"{limit} sampler attach -p {pid} -d 2 -f folded -o -"))
        assert stacks.count("_start", "main", "busy") > 100 and stacks.count("parked") > 500, stacks.text
        assert "TracerPid:\t0" in guest.output(f"cat /proc/{pid}/status")
    finally:
        guest.output(f"kill {pid}")


def dump(guest: Guest, variant: str) -> None:
    pid = guest.output(f"/{variant}/deadlock & echo $!").strip()
    try:
        guest.output(f"until [ $(cat /proc/{pid}/task/*/syscall | grep -c '^98 ') = 2 ]; do :; done; sleep 1")
        text = guest.output(f"sampler dump -p {pid}")
        for word in "read_request", "transfer", "audit", "futex", "_start":
            assert word in text, text
        assert "\nDeadlock\n" in text and "unwind error" not in text, text
    finally:
        guest.output(f"kill {pid}")


def python_dump(guest: Guest) -> None:
    pid = guest.output(f"{PYTHON} /python/parked.py >truth & echo $!").strip()
    try:
        truth = json.loads(guest.output("until grep -q tasks truth; do sleep 1; done; cat truth"))
        [process] = json.loads(guest.output(f"sampler dump -p {pid} --json"))["processes"]
        for kind in "threads", "tasks":
            found = {it["name"]: it["frames"] for it in process[kind]}
            for expected in truth[kind]:
                lines = [it["line"] for it in found[expected["name"]] if it["module"] == "[Python]"]
                assert lines == [it[2] for it in expected["frames"]], process
    finally:
        guest.output(f"kill {pid}")


def python_run(guest: Guest) -> None:
    stacks, _ = guest.record(f"{PYTHON} /python/shop.py 3")
    for name in "parse_order", "query_stock":
        frames = ["_start", "handle_request (shop.py)", f"{name} (shop.py)"]
        assert stacks.count(*frames) > 50, stacks.text
    stacks, _ = guest.record(f"{PYTHON} /python/gil.py", "--blame")
    assert stacks.count("[lock GIL held by report-builder]", "crunch (gil.py)") > 20, stacks.text


def unharmed(guest: Guest, command: str, options: str) -> str:
    """Each of these workloads judges itself."""
    printed = guest.output(f"sampler run -q -o out.folded {options} -- {command}")
    assert printed.startswith("ok"), printed
    return printed[2:].strip()


def cut_is_reported(guest: Guest) -> None:
    done = guest.run(f"sampler run -q -o out.folded {FAST} -- /no-fp/endless_write SIGWINCH")
    assert done.status == 1 and "cut a call of write short" in done.stderr, done


def reports(guest: Guest, capture: Path) -> None:
    folded = guest.output(f"sampler report /captures/{capture.name} -o - --lines --blame --group-by tid")
    assert folded == capture.with_suffix(".folded").read_text(), folded


def plan(signs: bool) -> dict[str, Check]:
    """Signed programs run on either processor, since the instructions do nothing on an old one."""
    checks: dict[str, Check] = {}

    def add(check: Callable[..., object], **arguments: object) -> None:
        words = [str(getattr(value, "name", value)) for value in arguments.values()]
        checks[" ".join([check.__name__, *words]).strip()] = partial(check, **arguments)

    add(has_authentication, expected=signs)
    for variant in ["signed-fp", "signed-no-fp"] if signs else ["fp", "no-fp"]:
        for check in no_skipped_frames, vdso, signal_frames, large_frames, awkward, family, attach, dump:
            add(check, variant=variant)
        # At this rate the default ring overflows if the host holds up an emulated CPU for 70 ms.
        add(no_skipped_frames, variant=variant, options=f"{PERF} --ring-pages 8192")
        add(signal_frames, variant=variant, options=PERF)
        for name in "shares", "twins", "leaf_twins":
            add(shares, command=f"/{variant}/{name}")
        add(shares, command=f"/{variant}/shares", options=PERF)
    for variant in "static", "no-tables":
        add(no_skipped_frames, variant=variant)
        add(signal_frames, variant=variant)
    add(go, options="")
    add(go, options=PERF)
    # This moves the sampler's own mappings, which must not pass for the size of the address space.
    add(attach, variant="signed-fp", limit="ulimit -s unlimited;")
    variant = "signed-fp" if signs else "no-fp"
    for options, names in (
        (FAST, WAITS + LIFECYCLE + TRANSFERS),
        (f"{FAST} --guard-calls", WAITS + TRANSFERS),
        (PERF, TRANSFERS),
    ):
        for name in names:
            add(unharmed, command=f"/{variant}/{name}", options=options)
    add(unharmed, command=f"/{variant}/allow_all /{variant}/big_writes", options=FAST)
    add(unharmed, command=f"/{variant}/constant_timeout", options=FAST)
    add(cut_is_reported)
    add(python_dump)
    add(python_run)
    for arch in "aarch64", "x86_64":
        add(reports, capture=CAPTURES / f"v1-{arch}.sampler")
    return checks


def main(words: list[str]) -> int:
    passed = failed = 0
    for cpu, signs in ("max,pauth-impdef=on", True), ("cortex-a72", False):
        checks = {f"{cpu.split(',')[0]}: {name}": check for name, check in plan(signs).items()}
        wanted = [name for name in checks if not words or any(word in name for word in words)]
        if not wanted:
            continue
        with closing(Guest(cpu)) as guest:
            for name in wanted:
                try:
                    print(f"ok    {name}  {checks[name](guest) or ''}", flush=True)
                    passed += 1
                except AssertionError as error:
                    print(f"FAIL  {name}\n{error}", flush=True)
                    failed += 1
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
