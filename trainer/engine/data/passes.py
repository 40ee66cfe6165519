"""The record of one pass over a stream: how far it has come, and what a resume checks itself against."""

from typing import Any

from trainer.engine.data.iterable_workers import START, BatchInfo, StreamSnapshot

Pass = dict[str, Any]
"""One pass, as a checkpoint holds it.

``epoch`` and ``cycle`` identify it, and ``lanes`` has a ``WorkerProgress`` for each worker. For a stream
without a ``state_dict``, ``first`` is the digest of the first batch.
"""

WorkerProgress = dict[str, Any]
"""One worker's part of a pass, as a checkpoint holds it.

- ``given``: the number of batches so far.
- ``anchors``: the two latest snapshots.
- ``ended``: whether the worker has reached the end of its stream.
- ``untouched``: whether the stream had the same signature at that end as at the start.

A stream with a ``state_dict`` has three more entries, which older checkpoints lack:

- ``older``: the two latest snapshots at multiples of ``batches_to_verify``.
- ``digests``: those of the first and of the latest batches, by number.
- ``before``: the signature at the start.
"""

NO_PROGRESS: WorkerProgress = {"given": 0, "anchors": [], "ended": False, "untouched": False}


def advanced(
    progress: WorkerProgress, info: BatchInfo, has_batch: bool, batches_to_verify: int
) -> WorkerProgress:
    """Returns a worker's progress after its report ``info``. Earlier positions keep the old object."""
    given = info.number + 1 if has_batch else info.number
    progress = {**progress, "given": given, "ended": not has_batch}
    if info.before is not None:
        progress["before"] = info.before
    progress["untouched"] = info.after is not None and info.after == progress.get("before")
    if info.state is not None:
        progress["anchors"] = [*progress["anchors"][-1:], (given, info.state)]
        if given % batches_to_verify == 0:
            progress["older"] = [*progress.get("older", [])[-1:], (given, info.state)]
    if info.digest is not None:
        digests = {**progress.get("digests", {}), info.number: info.digest}
        middle = range(batches_to_verify, given - 2 * batches_to_verify)
        progress["digests"] = {number: digest for number, digest in digests.items() if number not in middle}
    return progress


def without_states(record: Pass) -> Pass:
    """Returns the part of ``record`` that is needed to read the pass again from its start."""
    workers = [{key: progress[key] for key in NO_PROGRESS} for progress in record["lanes"]]
    return {**record, "lanes": [{**progress, "anchors": []} for progress in workers]}


def start_snapshots(record: Pass) -> list[StreamSnapshot]:
    """Returns the start of the pass, for each worker."""
    return [START] * len(record["lanes"])


def latest_snapshots(record: Pass, mid_pass: bool) -> list[StreamSnapshot]:
    """Returns each worker's latest usable snapshot. ``mid_pass`` says that this pass will be continued."""
    snapshots = []
    for progress in record["lanes"]:
        usable = progress["anchors"]
        if not mid_pass and not progress["ended"]:
            # A state that is loaded but not read from would carry over into the next pass.
            usable = [snapshot for snapshot in usable if snapshot[0] < progress["given"]]
        snapshots.append(tuple(usable[-1]) if usable else START)
    return snapshots


def verifiable_snapshots(record: Pass, batches_to_verify: int) -> list[StreamSnapshot]:
    """Returns each worker's latest snapshot that is followed by that many batches with known digests."""
    snapshots = []
    for progress in record["lanes"]:
        last_usable = progress["given"] - batches_to_verify
        usable = [snapshot for snapshot in progress.get("older", []) if snapshot[0] <= last_usable]
        snapshots.append(tuple(usable[-1]) if usable else START)
    return snapshots


def items_behind(record: Pass, snapshots: list[StreamSnapshot]) -> int | None:
    """Returns the number of items, batches and workers' ends, from ``snapshots`` to the saved position.

    If the pass was read to its end, the result is None, for all items: the batch size may have changed since.
    """
    if all(progress["ended"] for progress in record["lanes"]):
        return None
    pairs = zip(record["lanes"], snapshots, strict=True)
    return sum(progress["given"] + int(progress["ended"]) - number for progress, (number, _) in pairs)


def left_stream_unchanged(record: Pass) -> bool:
    """Whether every worker's stream was the same after the pass as before it."""
    return all(progress["untouched"] for progress in record["lanes"])
