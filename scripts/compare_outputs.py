#!/usr/bin/env python3
"""Runs real programs bare and sampled, at 100 and 1,000 Hz, and compares what they put out.

Usage: scripts/compare_outputs.py [SECTION]...
Sections: pipelines git (seconds each), and cpython (about ten minutes). The default is all three.

It needs git, perl, xz, zstd, and Debian's python3 with libpython3.11-testsuite. ROUNDS repeats each
sampled run, and SAMPLER names the binary (default: target/release/sampler).
"""

import contextlib
import difflib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence

from lib.common import ROOT, SAMPLER

ROUNDS = int(os.environ.get("ROUNDS", "1"))
RATES = ("100", "1000")
PYTHON = "/usr/bin/python3"
# None of these writers looks at how much a write took.
UNBUFFERED = f"{PYTHON} -u -c 'import sys; sys.stdout.write(\"x\" * %d)'"
SOCKET = (
    "import socket, os\n"
    "a, b = socket.socketpair()\n"
    "if os.fork(): a.close(); print(len(b.recv(30_000_000, socket.MSG_WAITALL)))\n"
    "else: b.close(); a.send(bytes(30_000_000))"
)
PIPELINES = [
    "dd if=/dev/urandom bs=8M count=12 status=none | wc -c",
    "dd if=/dev/zero of=zeros bs=64M count=4 status=none; wc -c <zeros",
    "head -c 50M /dev/urandom | tee noise | wc -c; wc -c <noise",
    f"{UNBUFFERED % 50_000_000} | cksum",
    f"{UNBUFFERED % 1_000_000} | gzip -n | cksum",
    f"{PYTHON} -c '{SOCKET}'",
    "perl -e 'syswrite STDOUT, \"y\" x 20_000_000' | xz -0 -T2 | xz -d | cksum",
    "seq 1500000 | sort -r | zstd -T2 | zstd -d | cksum",
    "tar c -C /usr include | gzip -1n | gzip -d | tar t | cksum",
    "seq 60 | xargs -P8 -n1 sh -c 'seq $0 9000 | cksum' | sort | cksum",
]
GIT = [
    (
        f"rm -rf copy; git init -q copy; cp -r '{ROOT}/src' '{ROOT}/fixtures' copy; cd copy; git add .;"
        " export GIT_{AUTHOR,COMMITTER}_{NAME=a,EMAIL=a,DATE=2020-01-01T00:00:00Z};"
        " git commit -qm a; git gc -q; git clone -q --no-local . clone; cd clone; git fsck;"
        " git log -p | cksum; git archive HEAD | cksum; git grep -c fn | cksum"
    )
]
# The tests of VSOCK hang on a virtual machine that has no loopback for it.
CPYTHON = [
    f"{PYTHON} -m test -v --ignore '*VSOCK*' test_{name}"
    for name in ("io", "fileio", "os", "selectors", "socket", "signal", "eintr", "subprocess")
]


def verdicts(output: str) -> str:
    """Of a test run's output, the part that doesn't change from run to run."""
    return "\n".join(
        re.findall(r"^(?:FAIL:|ERROR:|Ran \d+|OK|FAILED).*?(?= in \S+s$|$)", output, re.MULTILINE)
    )


def outcome(script: str, wrapper: Sequence[str], essence: Callable[[str], str]) -> tuple[list[str], str]:
    """What the script put out, and what the sampler said that it changed."""
    done = subprocess.run(
        [*wrapper, "bash", "-o", "pipefail", "-c", f"exec 2>&1; {script}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        check=False,
    )
    return [*essence(done.stdout).splitlines(), f"exit status {done.returncode}"], done.stderr


def differences(script: str, essence: Callable[[str], str]) -> int:
    """How many sampled runs differ from the bare one.

    A cut that the program makes good by itself is known to happen rarely, and counts only if it happens again.
    """
    bare, count = outcome(script, [], essence)[0], 0
    if essence is str and bare[-1] != "exit status 0":
        raise SystemExit(f"{script} fails without the sampler: {bare[-3:]}")
    for rate in RATES * ROUNDS:
        wrapper = [SAMPLER, "run", "-q", "-r", rate, "-o", "out.sampler", "--"]
        sampled, said = outcome(script, wrapper, essence)
        if said and sampled == bare:
            print(f"at {rate} Hz: {said}", end="")
            sampled, said = outcome(script, wrapper, essence)
        if said or sampled != bare:
            count += 1
            print(said, *difflib.unified_diff(bare, sampled, "bare", f"{rate} Hz", lineterm=""), sep="\n")
    print("DIFFERS" if count else "same   ", script[:90].replace("\n", "; "), flush=True)
    return count


def main() -> None:
    sections: dict[str, tuple[list[str], Callable[[str], str]]] = {
        "pipelines": (PIPELINES, str),
        "git": (GIT, str),
        "cpython": (CPYTHON, verdicts),
    }
    chosen = sys.argv[1:] or list(sections)
    if not set(chosen) <= set(sections):
        raise SystemExit(__doc__)
    cases = [(script, sections[name][1]) for name in chosen for script in sections[name][0]]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        count = sum(differences(*case) for case in cases)
    print(f"{count} of {len(cases) * len(RATES) * ROUNDS} sampled runs differ")
    sys.exit(bool(count))


main()
