"""The record of one pass over a stream: how far it has come, and what a resume checks itself against."""

from typing import Any

from trainer.engine.data.iterable_workers import START, Anchor, Note

Pass = dict[str, Any]
"""How far one pass over the stream has come: its epoch, its cycle, and an entry for each lane."""

Lane = dict[str, Any]
"""One worker's part of a pass.

``given`` counts its batches, and ``anchors`` has the two latest states. A stream with a ``state_dict`` also
has ``older``, the two latest states at whole windows, ``digests`` of the first and of the latest batches, and
``before``, its signature at the start. Older checkpoints lack these three.
"""

NEW_LANE: Lane = {"given": 0, "anchors": [], "ended": False, "untouched": False}


def advanced(lane: Lane, note: Note, has_batch: bool, window: int) -> Lane:
    """A new entry for ``lane`` after ``note``. Earlier positions keep the old one."""
    given = note.number + has_batch
    lane = {**lane, "given": given, "ended": not has_batch}
    if note.before is not None:
        lane["before"] = note.before
    lane["untouched"] = note.after is not None and note.after == lane.get("before")
    if note.state is not None:
        lane["anchors"] = [*lane["anchors"][-1:], (given, note.state)]
        if given % window == 0:
            lane["older"] = [*lane.get("older", [])[-1:], (given, note.state)]
    if note.digest is not None:
        digests = {**lane.get("digests", {}), note.number: note.digest}
        lane["digests"] = {n: digest for n, digest in digests.items() if not window <= n < given - 2 * window}
    return lane


def without_states(record: Pass) -> Pass:
    """What it takes to read a pass again from its start."""
    lanes: list[Lane] = [{key: lane[key] for key in NEW_LANE} | {"anchors": []} for lane in record["lanes"]]
    return {**record, "lanes": lanes}


def latest_anchors(record: Pass, going_on: bool) -> list[Anchor]:
    anchors = []
    for lane in record["lanes"]:
        # A state that is loaded and not read from would carry over into the next pass.
        usable = [at for at in lane["anchors"] if going_on or lane["ended"] or at[0] < lane["given"]]
        anchors.append(tuple(usable[-1]) if usable else START)
    return anchors


def older_anchors(record: Pass, window: int) -> list[Anchor]:
    """For each lane, the latest state that a whole window of known batches follows."""
    anchors = []
    for lane in record["lanes"]:
        usable = [at for at in lane.get("older", []) if at[0] <= lane["given"] - window]
        anchors.append(tuple(usable[-1]) if usable else START)
    return anchors


def items_behind(record: Pass, anchors: list[Anchor]) -> int | None:
    """How many batches and ends of lanes lie between ``anchors`` and the record's position.

    None stands for all, if the pass was read to its end: the batch size may have changed since.
    """
    if all(lane["ended"] for lane in record["lanes"]):
        return None
    pairs = zip(record["lanes"], anchors, strict=True)
    return sum(lane["given"] + lane["ended"] - at for lane, (at, _) in pairs)
