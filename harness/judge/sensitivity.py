"""Says how large an error an agreement would have caught."""

import math
from collections import defaultdict
from collections.abc import Sequence

from harness.judge.bias import BiasTests
from harness.judge.trace import Figure, Moment
from harness.judge.verdict import shortlist


def would_have_caught(judged: Sequence[tuple[Moment, Figure, float]], bias: BiasTests) -> str:
    """Of an error that is there in each step. `judged` are the figures with their bounds."""
    for quantity in ("gradient", "update"):
        sized = [
            (moment, figure.tensor, figure.fit.truth, bound)
            for moment, figure, bound in judged
            if figure.quantity == quantity and figure.fit and math.isfinite(figure.fit.truth)
        ]
        if any(truth for _, _, truth, _ in sized):
            return _in_words(quantity, sized, bias)
    return "" if any(bound for *_, bound in judged) else "any difference"


def _in_words(quantity: str, sized: list[tuple[Moment, str, float, float]], bias: BiasTests) -> str:
    steps: dict[Moment, list[tuple[float, float]]] = defaultdict(list)
    factors = {name: test.bound for name, test in bias.factors.items()}
    for moment, name, truth, bound in sized:
        steps[moment].append((truth, bound))
        if truth:
            factors[name] = min(factors.get(name, math.inf), bound / truth)
    norms = [[math.hypot(*column) for column in zip(*step, strict=True)] for step in steps.values()]
    anywhere = min(bound / truth for truth, bound in norms if truth)
    common = min(*factors.values(), bias.model.bound if bias.model else math.inf)
    words = (
        f"any error above {_percent(anywhere)} of the {quantity}'s norm, "
        f"and a factor that is {_percent(common)} off"
    )
    in_one_tensor = max((factor for factor in factors.values() if factor < 1), default=0.0)
    if in_one_tensor > 1.5 * common:
        words += f" ({_percent(in_one_tensor)} if only in one tensor)"
    if blind := tuple(name for name, factor in factors.items() if factor >= 1):
        words += f", but no factor in {shortlist(blind)}, whose {quantity} is lost in rounding"
    return words


def _percent(share: float) -> str:
    """Rounded up, to two digits."""
    if share <= 0:
        return "0%"
    decimals = max(0, 1 - math.floor(math.log10(100 * share)))
    return f"{math.ceil(100 * share * 10**decimals) / 10**decimals:.{decimals}f}%"
