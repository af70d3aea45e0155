"""Python functions as cluster jobs that survive preemption.

    executor = sendoff.Executor("logs", partition="low", cpus=4, timeout="2h")
    job = executor.submit(fit, 0.1)
    job.result()

Inside `fit`, `sendoff.context()` checkpoints and reports.
"""

from ._context import Context, context
from ._errors import Error, JobError, Pruned, RemoteTraceback, Stopped

__all__ = [
    "Array",
    "Context",
    "Error",
    "Executor",
    "Job",
    "JobError",
    "Pruned",
    "RemoteTraceback",
    "Stopped",
    "context",
]

# Every job imports this package, so it loads neither `typing` nor what only a submitter needs.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._array import Array
    from ._executor import Executor
    from ._job import Job
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'sendoff' has no attribute {name!r}")
        return getattr(__import__(f"sendoff._{name.lower()}", fromlist=[name]), name)

    def __dir__():
        return __all__
