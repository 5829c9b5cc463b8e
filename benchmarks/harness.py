"""Interleaved timing of implementations, each in its own process."""

import importlib
import json
import re
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

COMMAND = [sys.executable, "-m", "senet_gluon"]
# PyTorch is faster if freed maps aren't handed back to the system.
PEER_SETTINGS = ["env", "MALLOC_TRIM_THRESHOLD_=8000000000", "MALLOC_MMAP_THRESHOLD_=8000000000"]


def create_contender(function, *arguments, python=sys.executable):
    """`function` is "module.name". It is called with `arguments`, and returns the work to time."""
    command = [python, "-m", "benchmarks.harness", function, json.dumps(arguments, default=str)]
    return command if python in (sys.executable, None) else [*PEER_SETTINGS, *command]


def compare(title, contenders, rounds=7, seconds=0.4):
    """Print each median, its ratio to the first contender's, and the process's peak memory."""
    contenders = {name: command for name, command in contenders.items() if command[0]}
    times, memory = {name: [] for name in contenders}, {}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {name: stack.enter_context(subprocess.Popen(c, **pipes)) for name, c in contenders.items()}
        for worker in workers.values():
            worker.stdout.readline()
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(0.05)  # until the last one's threads stop spinning
                print(seconds, file=worker.stdin, flush=True)
                durations, memory[name] = json.loads(worker.stdout.readline())
                times[name] += durations
    medians = {name: statistics.median(durations) for name, durations in times.items()}
    first = next(iter(medians.values()))
    print(f"\n{title}")
    for name, median in medians.items():
        print(f"  {name:<40}{1000 * median:9.1f} ms {median / first:6.2f}x {memory[name]:6} MB", flush=True)


def get_peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def time_command(*command):
    """A command's wall time and its output."""
    start = time.perf_counter()
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - start, result.stdout


def report_accuracy(title, *command):
    """Print the accuracy that a training command ends with, and its wall time."""
    seconds, output = time_command(*command)
    print(f"  {title:<44}{re.search(r'Accuracy: ([0-9.]+%)', output)[1]} in {seconds:.0f} s", flush=True)


def serve(function, arguments):
    replies, sys.stdout = sys.stdout, sys.stderr
    module, name = function.split(".")
    work = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(arguments))
    work()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        durations = []
        while sum(durations) < float(line):
            start = time.perf_counter()
            work()
            durations.append(time.perf_counter() - start)
        print(
            json.dumps([durations, getattr(work, "get_megabytes", get_peak_megabytes)()]),
            file=replies,
            flush=True,
        )


if __name__ == "__main__":
    serve(*sys.argv[1:])
