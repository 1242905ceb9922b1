"""What a verdict must say, and may not say, of tensors that no library has described."""

from harness.checkers.base import Compared, Doubt, Located, Note, Required, Result
from harness.checkers.feeding import verdict_of
from harness.events.recording import Recording
from harness.events.records import whole_name
from harness.judge.verdict import shortlist
from harness.placing.alone import names_of, separate
from harness.placing.confirming import confirm
from harness.placing.held import has_distinct_ranks
from harness.placing.placement import ADVICE, Placement
from harness.placing.renaming import names_by_rank, renamed


def without_a_baseline(run: Recording) -> tuple[Recording, list[Result]]:
    """Returns the run with its shards told from its replicas, as far as it shows them itself."""
    if not has_distinct_ranks(run):
        return run, []
    replicas, uncertain = separate(run)
    results: list[Result] = []
    if uncertain:
        text = (
            f"the ranks differ in {shortlist(tuple(uncertain))}, and only a baseline can tell "
            "whether these are shards, or replicas that have parted"
        )
        results.append(Doubt(text))
    return renamed(run, names_by_rank(zip(replicas, names_of(replicas), strict=True))), results


def _stands(result: Result, placement: Placement) -> bool:
    """Whether it is true however wrong the guess is."""
    if isinstance(result, Compared):
        return result.figure.quantity == "replicas" and result.figure.tensor in placement.certain
    return not isinstance(result, Located | Required)


def as_far_as_confirmed(
    results: list[Result], placement: Placement, baseline: Recording
) -> list[Result]:
    """A guess that is wrong looks like a fault, so findings stand only if it is confirmed.

    Without a finding all gradients have agreed, which confirms it.
    """
    if placement.guessed:
        unconfirmed = confirm(placement, baseline).unconfirmed
        if unconfirmed and verdict_of(results, len(placement.command.steps[0].ranks)).findings:
            names = tuple(dict.fromkeys(whole_name(name) for name in unconfirmed))
            text = (
                f"the gradients differ, but the place of {shortlist(names)} in the baseline is a "
                "guess that the losses do not confirm. So either the forward pass is wrong, or "
                f"the guess: start both from the same weights, or {ADVICE}"
            )
            return [Doubt(text), *(r for r in results if _stands(r, placement))]
    if placement.lacking:
        text = (
            "the ranks start with some of the baseline's layers twice, and none with "
            f"{shortlist(placement.lacking)}: either they take the wrong layers, or they draw "
            "theirs from one seed. Start both from the same weights, or give each rank a seed"
        )
        results = [*results, Doubt(text)]
    return [*results, Note(f"the ranks' tensors were placed in the baseline's {placement.method}")]
