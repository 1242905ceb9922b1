"""The table through which a baseline's ranks find the command's weights."""

from msgspec import Struct

from harness.events import log
from harness.events.recording import Recording
from harness.events.records import Part
from harness.scripts.folder import RunFolder

NEVER_STEPPED = 0  # stands for the step, for a parameter that no optimizer holds
_FILE = "weights"


class ForcedWeights(Struct):
    """By each name of a parameter, and then by the number of a step."""

    before: dict[str, dict[int, list[Part]]]
    after: dict[str, dict[int, list[Part]]]

    @classmethod
    def of(cls, run: Recording) -> "ForcedWeights":
        table = cls(before={}, after={})
        for step in run.steps:
            for name in step.before:
                table.before.setdefault(name, {})[step.number] = step.before.parts(name)
            for name in step.after:
                table.after.setdefault(name, {})[step.number] = step.after.parts(name)
        for step in run.steps:
            for name, first_name in step.first_names.items():
                if first_name not in table.before and first_name in step.working:
                    table.before[first_name] = {NEVER_STEPPED: step.working.parts(first_name)}
                table.before[name] = table.before.get(first_name, {})
        return table

    def write_to(self, folder: RunFolder) -> None:
        folder.write(_FILE, log.encode(self))

    @classmethod
    def read_from(cls, folder: RunFolder) -> "ForcedWeights":
        return log.decode((folder.path / _FILE).read_bytes(), cls)
