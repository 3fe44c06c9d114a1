"""An arm64 Linux under qemu that runs shell commands, and the stacks that it records."""

import base64
import os
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass

# Only a hang takes this long.
PATIENCE_SECONDS = 180


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str


class Stacks:
    """Folded stacks, outermost frame first."""

    def __init__(self, text: str):
        self.text = text
        rows = (line.replace("_[i]", "").rsplit(" ", 1) for line in text.splitlines())
        self.rows = [(frames.split(";"), int(count)) for frames, count in rows]

    def weight(self, test: Callable[[list[str]], bool]) -> int:
        return sum(count for frames, count in self.rows if test(frames))

    def count(self, *names: str) -> int:
        """The periods of the stacks that hold all these frames, in this order."""

        def holds(frames: list[str]) -> bool:
            rest = iter(frames)
            return all(name in rest for name in names)

        return self.weight(holds)


class Guest:
    """The environment names qemu, the kernel and the initrd."""

    def __init__(self, cpu: str):
        command = [os.environ["QEMU"], "-M", "virt", "-cpu", cpu, "-smp", "2", "-m", "1024"]
        command += ["-display", "none", "-serial", "stdio", "-nic", "none", "-no-reboot"]
        command += ["-kernel", os.environ["KERNEL"], "-initrd", os.environ["INITRD"]]
        command += ["-append", "console=ttyAMA0 loglevel=1 panic=-1"]
        self.qemu = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._answer()

    def close(self) -> None:
        self.qemu.kill()
        self.qemu.wait()

    def run(self, line: str) -> Done:
        assert self.qemu.stdin
        self.qemu.stdin.write(line.encode() + b"\n")
        self.qemu.stdin.flush()
        return self._answer()

    def output(self, line: str) -> str:
        """Of a command that must succeed."""
        done = self.run(line)
        assert done.status == 0, f"{line}: {done}"
        return done.stdout

    def record(self, command: str, options: str = "") -> tuple[Stacks, str]:
        """The stacks of a command, and what it printed."""
        printed = self.output(f"sampler run -o out.folded {options} -- {command}")
        return Stacks(self.output("cat out.folded")), printed

    def _answer(self) -> Done:
        assert self.qemu.stdout
        watchdog = threading.Timer(PATIENCE_SECONDS, self.qemu.kill)
        watchdog.start()
        try:
            line = next((it for it in self.qemu.stdout if it.startswith(b"answer:")), None)
        finally:
            watchdog.cancel()
        if line is None:
            raise RuntimeError("the guest crashed or hung")
        _, status, *texts = line.strip().split(b":")
        return Done(int(status), *(base64.b64decode(it).decode(errors="replace") for it in texts))
