"""Tables and data frames."""

import collections
import dataclasses
import html

import pytest

HOSTILE = "<img src=x onerror=alert(1)>$x$"


def test_a_users_text_stays_text(executor):
    def fail(given):
        raise ValueError(HOSTILE)

    array = executor.with_options(name=HOSTILE, workers=1).map(fail, [{HOSTILE: HOSTILE}] * 25)
    array.wait()
    for shown in (array._repr_html_(), array[0]._repr_html_(), array.plot()._repr_svg_()):
        assert "<img" not in shown and "&lt;img" in shown
    assert (
        array._repr_html_().count(html.escape(f"ValueError: {HOSTILE}")) == 20 and "and 5 more" in array._repr_html_()
    )


def test_a_frame_has_inputs_states_and_results_without_waiting(executor):
    pytest.importorskip("pandas")
    array = executor.with_options(hold=True).map(
        lambda it: {"inverse": 1 / it["rate"]}, [{"rate": r} for r in (1e-12, 0, 1)]
    )
    for item in array[:2]:
        item.release()
        item.wait()
    frame = array.frame()
    assert list(frame.columns) == ["input.rate", "state", "result.inverse", "failure"]
    assert (list(frame["input.rate"]), list(frame.state)) == ([1e-12, 0, 1], ["completed", "failed", "held"])
    assert frame["result.inverse"][0] == 1e12 and frame.failure[1].startswith("ZeroDivisionError")


def test_a_frame_has_a_column_for_each_field_of_a_result(executor):
    pytest.importorskip("pandas")
    kinds = [dataclasses.make_dataclass("Fit", ["loss"]), collections.namedtuple("Fit", ["loss"])]
    array = executor.with_options(hold=True).map(lambda at: kinds[at](at + 0.5), range(2))
    assert list(array.frame().columns) == ["input", "state", "result", "failure"]
    array.release()
    array.wait()
    assert list(array.frame()["result.loss"]) == [0.5, 1.5]
