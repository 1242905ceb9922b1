"""Where and when results were made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness.results.record import Record

COMMIT_DIGITS = 12


def environments_of(records: Sequence[Record]) -> list[dict[str, object]]:
    """One for each machine and day, so that no result passes for newer than it is."""
    places: defaultdict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in records:
        if record.devices and not record.left_over:
            devices = record.devices.partition("; ")[0]  # what follows is of one case
            places[record.row, record.time[:10], record.host, devices].append(record)
    return [
        {"name": row, "date": date, "host": host, "devices": devices, "count": len(own)}
        | {"versions": _versions(own), "standIns": any(record.stand_ins for record in own)}
        for (row, date, host, devices), own in sorted(places.items())
    ]


def facts_of(record: Record) -> list[tuple[str, str]]:
    if record.is_damaged:
        return []
    commit = record.commit[:COMMIT_DIGITS]
    if record.uncommitted:
        commit += " with uncommitted changes"
    facts = {
        "Date": record.time.replace("T", " ").replace("+00:00", " UTC"),
        "Environment": record.row,
        "Machine": ", ".join(filter(None, (record.host, record.devices))),
        "Versions": ", ".join(filter(None, (_versions([record]), f"Python {record.python}"))),
        "Commit": commit,
        "Stand-ins for": "; ".join(record.stand_ins),
    }
    return [(name, text) for name, text in facts.items() if text]


def _versions(records: Iterable[Record]) -> str:
    pairs = {pair for record in records for pair in record.versions.items()}
    return ", ".join(map(" ".join, sorted(pairs)))
