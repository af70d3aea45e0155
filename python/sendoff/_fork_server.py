"""multiprocessing's fork server imports this in a job, and so outlives the scheduler's SIGTERM."""

import os

from ._signals import shield

if "SENDOFF_PYTHON_RANK" in os.environ:
    shield()
