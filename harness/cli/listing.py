"""List the models, and the engines with their options."""

import argparse
import inspect

from harness.case import UsageError, spell
from harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The first value of each option is its default."


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that --help and a mistyped flag do not wait for torch.
    from components_to_test.registry import non_distributed_component_funcs as registry
    from harness.engines.catalog import engine_class, engine_names, why_unavailable
    from harness.engines.versions import library_version

    print("models:")
    width = max(map(len, registry.names()))
    for name in registry.names():
        purpose = (inspect.getdoc(registry.get_callable(name)) or "").partition("\n")[0]
        print(f"  {name:{width}}  {purpose}")

    print("\nengines, with the options for --set (the default first):")
    for name in engine_names():
        try:
            engine = engine_class(name)
        except UsageError as error:
            print(f"  {name}  ({error})")
            continue
        state = why_unavailable(engine) or f"{engine.library} {library_version(engine.library)}"
        print(f"  {name}  ({state})")
        for option, values in engine.choices().items():
            print(f"      {option}={'|'.join(map(spell, values))}")
    return Status.OK
