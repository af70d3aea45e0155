"""Adds up numbers until the file `gate` exists. Told to stop by the signal that it is given, it saves."""

import os
import signal
import sys
import time

stop_signals = []
signal.signal(getattr(signal, "SIG" + sys.argv[1]), lambda number, _: stop_signals.append(number))
if sys.argv[1] != "TERM":
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends this to every process


def write(path, text):
    with open(path + ".new", "w") as file:
        file.write(text)
    os.replace(path + ".new", path)


saved = os.environ["SENDOFF_DIR"] + "/saved"
step, total = 0, 0
if os.path.exists(saved):
    with open(saved) as file:
        step, total = map(int, file.read().split())
first, attempt = step, os.environ["SENDOFF_ATTEMPT"]
print("attempt", attempt, "resumes" if first else "begins", flush=True)

while not os.path.exists("gate"):
    step, total = step + 1, total + step
    write("working." + os.environ["SENDOFF_JOB_ID"], attempt)
    if stop_signals:
        write(saved, f"{step} {total}")
        sys.exit(0)
    time.sleep(0.05)
write(os.environ["SENDOFF_RESULT"], f'{{"first": {first}, "steps": {step}, "total": {total}}}')
