"""Kill a run with SIGKILL at 20 random moments, and check that each resumes to the same weights."""

import random
import subprocess
import time

from benchmarks.files import write_photos
from benchmarks.harness import COMMAND, time_command


def main(temporary_directory, peers):
    # Many short epochs, so that a good fraction of the time goes to writing checkpoints.
    train = [
        *COMMAND,
        "train",
        write_photos(temporary_directory / "data", 40, (16, 16)),
        "--epochs",
        "30",
        "--resume",
    ]

    def start(name):
        process = subprocess.Popen(
            [*train, "--out", temporary_directory / name],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while not (temporary_directory / name).exists() and process.poll() is None:
            time.sleep(0.002)
        return process

    process, start_time = start("alone"), time.time()
    process.wait()
    seconds = (temporary_directory / "alone/model.json").stat().st_mtime - start_time
    expected = (temporary_directory / "alone/weights.params").read_bytes()
    moments, steps, same = random.Random(0), [], 0
    for number in range(20):
        process, directory = start(str(number)), temporary_directory / str(number)
        time.sleep(moments.uniform(0, seconds))
        process.kill()
        process.wait()
        steps.append(
            max((int(p.stem[5:]) for p in directory.glob("checkpoints/step-*.safetensors")), default=0)
        )
        time_command(*train, "--out", directory)
        same += (directory / "weights.params").read_bytes() == expected
    print(f"\n{same} of 20 killed runs resumed to identical weights, from steps {sorted(steps)}")
    assert same == 20
