"""A loop over values that runs inside the ranks, so that they start only once."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

__tracebackhide__ = True

_NOTE = "parameterize: failed with "


def parameterize(
    argument: str, values: Iterable[Any]
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Call the function once for each of ``values``, as ``argument``. Stack it for a product."""
    values = list(values)
    if not values:
        raise ValueError(f"parameterize({argument!r}) has no values, so nothing would be tested")

    def decorate(func: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(func)
        def for_each_value(*args: Any, **kwargs: Any) -> None:
            for value in [kwargs.pop(argument)] if argument in kwargs else values:
                try:
                    func(*args, **kwargs, **{argument: value})
                except BaseException as error:
                    _name_combination(error, f"{argument}={value!r}")
                    raise

        # Or pytest would look for a fixture of that name.
        vars(for_each_value)["__signature__"] = _signature_without(func, argument)
        return for_each_value

    return decorate


def _signature_without(func: Callable[..., Any], argument: str) -> inspect.Signature:
    signature = inspect.signature(func)
    kept = [each for each in signature.parameters.values() if each.name != argument]
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in kept)
    if argument not in signature.parameters and not takes_any_keyword:
        name = getattr(func, "__name__", func)
        raise TypeError(f"parameterize({argument!r}): {name}{signature} has no such argument")
    return signature.replace(parameters=kept)


def _name_combination(error: BaseException, choice: str) -> None:
    # A note leaves the type and the message alone. Python 3.10 has no add_note.
    notes = vars(error).setdefault("__notes__", [])
    if notes and notes[-1].startswith(_NOTE):
        choice += ", " + notes.pop().removeprefix(_NOTE)
    notes.append(_NOTE + choice)
