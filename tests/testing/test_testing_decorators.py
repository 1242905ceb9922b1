import inspect

import pytest
from torch.multiprocessing import ProcessRaisedException

import harness
from harness import notes
from harness.ranks import NotEnoughDevices


def failing(*errors):
    """A function that raises each of ``errors`` in turn, and the list of those still to come."""
    remaining = list(errors)

    def func():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return func, remaining


def test_every_public_name_loads():
    assert all(callable(getattr(harness, name)) for name in harness.__all__)
    assert not hasattr(harness, "missing")


def test_stacked_parameterize_runs_the_product_every_time():
    seen = []

    @harness.parameterize("a", iter([1, 2]))
    @harness.parameterize("b", "xy")
    def record(prefix, a, b):
        seen.append(f"{prefix}{a}{b}")

    record("p")
    record("q", b="z")
    assert seen == ["p1x", "p1y", "p2x", "p2y", "q1z", "q2z"]
    assert list(inspect.signature(record).parameters) == ["prefix"]


def test_parameterize_refuses_what_would_test_nothing():
    with pytest.raises(ValueError, match="no values"):
        harness.parameterize("a", [])
    with pytest.raises(TypeError, match="no such argument"):
        harness.parameterize("a", [1])(lambda b: None)


@harness.parameterize("size", [1, 2])
def fails_on_size_two(rank, world_size, port, size):
    assert size < 2


def test_a_spawned_failure_names_its_combination():
    with pytest.raises(ProcessRaisedException, match=r"(?s)assert 2 < 2.*failed with size=2"):
        harness.spawn(fails_on_size_two)


def test_retries_are_reported_and_may_be_unlimited(capsys):
    func, _ = failing(*[OSError("context\nflaky disk")] * 7)
    notes.take()
    assert harness.rerun_on_exception(OSError, "flaky", max_try=None)(func)() == "done"
    assert capsys.readouterr().err.count("retrying func after OSError: flaky disk") == 7
    assert len(notes.take()) == 7


def test_the_last_attempt_raises_its_own_error():
    func, remaining = failing(KeyError(1), KeyError(2), KeyError(3))
    with pytest.raises(KeyError, match="2"):
        harness.rerun_on_exception(max_try=2)(func)()
    assert len(remaining) == 1


@pytest.mark.parametrize(
    ("rerun", "error"),
    [
        (harness.rerun_on_exception(OSError), KeyError()),
        (harness.rerun_on_exception(pattern="flaky"), KeyError("solid")),
        (harness.rerun_on_exception(), NotEnoughDevices()),
        (harness.rerun_if_address_is_in_use(), AssertionError("wrong weights")),
    ],
)
def test_other_errors_are_not_retried(rerun, error):
    with pytest.raises(type(error)):
        rerun(failing(error)[0])()


def fails_in_two_ways(rank, world_size, port):
    import torch.distributed as dist

    harness.launch(rank, world_size, port, backend="gloo")
    dist.barrier()
    raise AssertionError("wrong weights") if rank else OSError("Address already in use")


def test_a_retry_does_not_hide_another_ranks_error(monkeypatch):
    monkeypatch.setattr("harness.ranks.group._GRACE_AFTER_FAILURE", 60)
    attempts = []

    @harness.rerun_if_address_is_in_use()
    def run():
        attempts.append(1)
        harness.spawn(fails_in_two_ways, 2)

    with pytest.raises(ProcessRaisedException, match="wrong weights"):
        run()
    assert len(attempts) == 1


def test_too_few_gpus_is_a_skip():
    func, _ = failing()
    assert harness.skip_if_not_enough_gpus(0)(func)() == "done"
    with pytest.raises(pytest.skip.Exception, match="needs 999 GPUs"):
        harness.skip_if_not_enough_gpus(999)(func)()


@pytest.mark.parametrize(("value", "skipped"), [("1", False), ("0", True)])
def test_environment_flag(monkeypatch, value, skipped):
    monkeypatch.setenv("SLOW", value)
    assert harness.run_on_environment_flag("slow").args == (skipped,)


def test_clearing_the_cache_keeps_signature_and_result():
    double = harness.clear_cache_before_run()(lambda value: 2 * value)
    assert (double(2), list(inspect.signature(double).parameters)) == (4, ["value"])
