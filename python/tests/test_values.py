"""What goes into a job and comes back."""

import ctypes
import json
import linecache
import math
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import sendoff

VALUES = [
    None,
    True,
    0,
    -(2**63),
    2**64,
    1e-12,
    1.0,
    -0.0,
    math.inf,
    "NaN",
    "é\0\n",
    "\udc80",
    b"\xff",
    (1, [2]),
    {1: {2}},
]


@pytest.mark.parametrize("workers", [None, 1])
def test_values_come_back_as_they_were(executor, workers):
    values = [*VALUES, {"shown": 1, "python_pickle": b""}, math.nan] if workers else VALUES[5:9]
    results = executor.with_options(workers=workers).map(lambda value: value, values)
    assert list(map(repr, results)) == list(map(repr, values))


def test_arguments_keywords_and_coroutines(executor):
    async def later(a, *, function):
        return a + function

    assert executor.submit(later, 1, function=2).result() == 3
    assert list(executor.with_options(workers=1).map(pow, [2, 3], [3, 2, 1])) == [8, 9]
    assert list(executor.map(abs, [])) == []


def test_a_cells_class_comes_back_as_itself_and_unchanged(python):
    script = """
        import sendoff
        SCALE = 1
        class Model:
            def size(self): return SCALE
        model = sendoff.Executor("logs").submit(Model).result()
        SCALE = 2
        print(type(model) is Model, Model().size())
    """
    assert python(script) == "True 2"


def test_an_exception_keeps_its_type_and_its_traceback(executor):
    class Diverged(ArithmeticError):
        def __init__(self, step, loss):
            super().__init__(f"at {step}")
            self.loss = loss

    class Unpicklable(Exception):
        def __init__(self):
            self.lock = threading.Lock()

    def fail(kind):
        raise [
            Diverged(3, 1e9),
            Unpicklable(),
            FileNotFoundError(2, "gone", "x"),
            SystemExit(3),
            KeyError("k" * 10**7),
        ][kind]

    array = executor.with_options(workers=1).map(fail, range(5))
    diverged, unpicklable, missing, exit, huge = array.results(return_exceptions=True)
    assert (type(diverged), str(diverged), diverged.loss) == (Diverged, "at 3", 1e9)
    assert isinstance(diverged.__cause__, sendoff.RemoteTraceback) and "in fail" in str(diverged.__cause__)
    assert (type(unpicklable), missing.filename, type(huge)) == (Unpicklable, "x", KeyError)
    assert (type(exit), exit.cause) == (sendoff.JobError, "task") and "SystemExit: 3" in str(exit)
    with pytest.raises(Diverged):
        array[0].result()
    assert "Diverged: at 3" in array[0].stderr()


def test_a_traceback_has_the_lines_of_a_cell(executor, monkeypatch):
    lines = ["def helper(x):\n", "    return 1 / x\n", "def outer():\n", "    return helper(0) + 1\n"]
    monkeypatch.setitem(linecache.cache, "/gone/cell.py", (0, None, lines, "/gone/cell.py"))
    exec(compile("".join(lines), "/gone/cell.py", "exec"), cell := {"__name__": "__main__"})
    shown = str(executor.submit(cell["outer"]).exception().__cause__)
    assert '"/gone/cell.py", line 4, in outer\n    return helper(0) + 1' in shown
    assert "line 2, in helper\n    return 1 / x" in shown


def test_a_traceback_has_the_lines_of_a_module_whose_lambda_travels(executor, here, monkeypatch):
    (here / "halves.py").write_text("def inner():\n    return 1 / 0\nouter = lambda: inner() + 1\n")
    monkeypatch.syspath_prepend(here)
    shown = str(executor.submit(__import__("halves").outer).exception().__cause__)
    assert "inner() + 1" in shown and "return 1 / 0" in shown


def test_a_crash_carries_its_cause_and_spares_the_other_items(executor):
    def crash(how):
        return [lambda: ctypes.string_at(0), lambda: os._exit(7), lambda: os._exit(0), lambda: "fine"][how]()

    *errors, fine = executor.with_options(workers=1).map(crash, range(4)).results(return_exceptions=True)
    assert [error.failure for error in errors[:2]] == [{"kind": "signal", "signal": 11}, {"kind": "exit", "code": 7}]
    assert "before the function returned" in str(errors[2]) and fine == "fine"


def test_what_cannot_be_pickled_is_named_and_leaves_no_job(executor, until):
    lock = threading.Lock()
    with pytest.raises(sendoff.Error, match="cannot be pickled.*the variable `lock`"):
        executor.submit(lambda: lock)
    with pytest.raises(sendoff.Error, match="an input cannot be pickled"):
        executor.with_options(workers=1).map(str, [*range(100_000), lock])
    with pytest.raises(ZeroDivisionError):
        executor.map(str, (1 / n for n in [1, 0]))
    assert executor.jobs() == []
    with pytest.raises(sendoff.Error, match="the result cannot be pickled"):
        executor.submit(lambda: threading.Lock()).result()


def test_another_python_is_named(executor, monkeypatch):
    with pytest.raises(sendoff.JobError, match="cannot start /no/python.*python="):
        executor.with_options(python="/no/python").submit(int).result()
    with pytest.raises(sendoff.JobError, match="cannot run the package sendoff"):
        executor.with_options(python="/bin/false").submit(int).result()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 1))
        job = executor.submit(int)
    with pytest.raises(sendoff.Error, match=r"pickled by cpython 3\.1, and .* is cpython 3\.\d+"):
        job.result()


def test_a_packed_slot_keeps_its_interpreter_and_each_item_its_log(executor):
    calls = []

    def note(n):
        calls.append(n)
        print("item", n)
        return os.getpid(), len(calls)

    array = executor.with_options(workers=1).map(note, range(50))
    pids, counts = zip(*array)
    assert (len(set(pids)), sorted(counts), array[7].stdout()) == (1, list(range(1, 51)), "item 7\n")


def test_a_job_has_the_directory_variables_and_modules_of_its_submission(executor, here, monkeypatch):
    (here / "src").mkdir()
    (here / "src/helper.py").write_text("VERSION = 1")
    monkeypatch.syspath_prepend(here / "src")
    monkeypatch.chdir(here / "src")
    monkeypatch.setenv("COLOUR", "red")
    held = executor.with_options(hold=True, env={"SIZE": 3})

    def look():
        return Path.cwd().name, os.environ["COLOUR"], os.environ["SIZE"], __import__("helper").VERSION

    jobs = [held.with_options(snapshot=frozen).submit(look) for frozen in (None, ".", "helper.py", here / "src")]
    (here / "src/helper.py").write_text("VERSION = 22")
    for job in jobs:
        job.release()
    assert [job.result() for job in jobs] == [("src", "red", "3", version) for version in (22, 1, 1, 1)]
    monkeypatch.chdir(here)


def test_the_command_shows_a_python_job_and_python_reads_a_commands(executor):
    @dataclass
    class Trial:
        rate: float

    def command(*words):
        line = [sendoff._command.program(), "--folder", "logs", *words]
        return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout

    array = executor.map(lambda trial: {"loss": math.nan, "rate": trial.rate}, [Trial(1e-12)])
    row = json.loads(command("result", "--flat", array.id))
    assert (row["input.rate"], row["result.loss"], row["result.rate"]) == (1e-12, "NaN", 1e-12)
    id = command("submit", "--", "sh", "-c", "echo '[1, 2.5]' >$SENDOFF_RESULT").strip()
    assert executor.attach(id).result() == {"code": 0, "value": [1, 2.5]}


def test_a_cells_cached_helper_and_a_pool_of_its_functions_work(python):
    script = """
        import functools, multiprocessing, sendoff
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def square(n): return n * n
        def work():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(square, [fib(10)])
        print(sendoff.Executor("logs").submit(work).result())
    """
    assert python(script) == "[3025]"
