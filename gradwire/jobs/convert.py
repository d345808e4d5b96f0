"""The part of `convert` that runs in the stack."""

import json
import signal
import sys
from typing import Any, Dict

from gradwire.errors import tell
from gradwire.files import reporting_storage_errors, user_path
from gradwire.pipelines.classification.conversion import convert

_SHOWN_FAULTS = 10


def main(request: Dict[str, Any]) -> None:
    # An exit, unlike the default death, removes the unfinished folder.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    data, out = (user_path(request[flag]) for flag in ("data", "out"))
    with reporting_storage_errors(out):
        result = convert(data, out, request["shards"], request["on_bad_record"] == "skip")
    for message in result.skipped[:_SHOWN_FAULTS]:
        tell(f"gradwire: warning: skipped {message}")
    counts = ", ".join(f"{count:,} {split}" for split, count in result.written.items())
    print(f"Read {result.description}.")
    print(f"Wrote {counts} records to {out}, and skipped {len(result.skipped):,}.")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
