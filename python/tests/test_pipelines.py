"""Dependencies, keys and caches."""

from pathlib import Path

import pytest

import sendoff
from sendoff._digest import digest


def test_handles_are_parents_and_results_flow(executor):
    data = executor.with_options(hold=True).submit(lambda: (1, 2))
    fits = executor.map(lambda n: {"fit": n * sum(data.result())}, [1, 2])
    scores = executor.with_options(workers=1).map_results(lambda model: model["fit"] + 1, fits)
    best = executor.submit(max, scores)
    assert best.info()["options"]["after"] == [scores.id]
    data.release()
    assert best.result() == 7


def test_a_failed_parent_and_a_pruned_trial_are_causes(executor):
    def trial(n):
        if n:
            raise sendoff.Pruned
        raise ValueError

    children = executor.map_results(str, executor.map(trial, [0, 1]))
    assert [error.cause for error in children.results(return_exceptions=True)] == ["dependency", "pruned"]


DRIVER = """
    import sys, sendoff
    SCALE = {scale}
    class Model:
        def score(self): return {score}
    def fit(trial):
        ctx = sendoff.context()
        model = ctx.restore(None)
        print(trial["n"], "new" if model is None else "resumed", file=open("ledger", "a"))
        model = model or Model()
        model.n = trial["n"]
        ctx.save(model)
        return SCALE * model.score()
    executor = sendoff.Executor("logs", workers=1)
    fits = executor.with_options(cache="fit").map(fit, {trials})
    print(fits.results(return_exceptions=True))
"""


def test_a_cache_computes_what_is_new_or_failed_with_todays_code(python):
    def run(**parts):
        Path("ledger").write_text("")
        return python(DRIVER.format(**parts)), sorted(Path("ledger").read_text().splitlines())

    first = run(scale=1, score="6 // self.n", trials=[{"n": 0, "m": 1}, {"n": 2, "m": 1}])
    assert "ZeroDivisionError" in first[0] and first[1] == ["0 new", "2 new"]
    mended = {"score": "6 // max(self.n, 1)", "trials": [{"m": 1, "n": n} for n in (3, 2, 0)]}
    assert run(scale=1, **mended) == ("[2, 3, 6]", ["0 resumed", "3 new"])
    assert run(scale=10, **mended) == ("[20, 30, 60]", ["0 new", "2 new", "3 new"])


def test_a_key_attaches_and_warns_of_other_work(executor, capsys):
    keyed = executor.with_options(key="one")
    first = keyed.submit(sorted, {"a", "b"})
    assert keyed.submit(sorted, {"b", "a"}).id == first.id == executor.attach("one").id
    assert "differ" not in capsys.readouterr().err
    assert keyed.submit(sorted, {"c"}).result() == ["a", "b"]
    assert "differ" in capsys.readouterr().err


def test_a_reduction_is_cached_by_its_parents_items(executor):
    def run(count):
        sweep = executor.with_options(cache="sweep", workers=1).map(abs, range(count))
        total = executor.with_options(cache="total").submit(sum, sweep)
        return total.result(), total.info()["origin"] is not None

    assert [run(3), run(3), run(4)] == [(3, False), (3, True), (6, False)]


def scaled(factor):
    return lambda x: factor * x


def loss(is_squared):
    def of(x):
        return abs(x)

    if is_squared:

        def of(x):  # noqa: F811
            return x * x

    return of


def test_functions_of_one_name_are_told_apart(executor):
    cached = executor.with_options(cache="losses", workers=1)
    assert list(cached.map(lambda of: of(3), [loss(False), loss(True)])) == [3, 9]
    assert [list(cached.map(loss(is_squared), [3])) for is_squared in (False, True)] == [[3], [9]]


def test_digests_tell_values_apart():
    numpy = pytest.importorskip("numpy")

    def values():
        circle = []
        circle.append(circle)
        arrays = [numpy.zeros(2), numpy.ones(2), numpy.zeros((1, 2)), numpy.sin, numpy.cos]
        functions = [scaled(1), scaled(2), lambda x: x + 1, lambda x: x + 2, min, max]
        return [
            1,
            1.0,
            True,
            "1",
            b"1",
            [1],
            (1,),
            {1},
            {1: 1},
            [[1], 2],
            [1, [2]],
            circle,
            Path("a"),
            *arrays,
            *functions,
        ]

    assert list(map(digest, values())) == list(map(digest, values()))
    assert len(set(map(digest, values()))) == len(values())
    shared = [1]
    assert digest({"a": shared, "b": shared}) == digest({"b": [1], "a": [1]})


def test_digests_stay_as_released_caches_have_them():
    value = [1, 0.5, "a", None, b"b", (True,), {"x": {1, 2}}, abs]
    assert digest(value) == "6732f5f560b08f5a29133a15c8b739d37d6055ef08f2f7f2c4b30311ff001cfe"
