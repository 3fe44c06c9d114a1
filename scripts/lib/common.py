"""What the measuring scripts share."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "fixtures/programs"
SAMPLER = os.path.abspath(os.environ.get("SAMPLER", ROOT / "target/release/sampler"))


def run(*command: object) -> str:
    """Runs a command that must succeed, and returns its output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed: {done.stderr[-500:]}")
    return done.stdout


@contextlib.contextmanager
def started(*command: object) -> Iterator["subprocess.Popen[str]"]:
    """Starts a command in a process group of its own, and ends that group afterwards."""
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, process_group=0
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def next_line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return process.stdout.readline()


def table(*headings: str) -> None:
    print()
    row(headings)
    print("|---" * len(headings) + "|")


def row(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
