"""Runs pytest so that each test's outcome is known, even if the process crashes or hangs."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from flexfork.files import scratch_folder, write_tree
from flexfork.testing.jobs import Jobs
from flexfork.testing.outcomes import Outcome


PLAN_FILE = "plan.json"
OUTCOMES_FILE = "outcomes.jsonl"


@dataclass(frozen=True)
class Plan:
    only: list[str] | None = None
    shard: int = 0
    shards: int = 1
    first: str = ""  # the start of the names of the tests to run first
    # If given, stop at the first failure that is not for lack of one of these names.
    new_names: list[str] | None = None


@dataclass(frozen=True)
class Run:
    status: int
    log: str
    # By test, or by file if that could not be collected.
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def tests(self, *kinds: str) -> list[str]:
        return [test for test, seen in self.outcomes.items() if seen.kind in kinds]


def watch_pytest(
    jobs: Jobs,
    arguments: Sequence[str],
    env: Mapping[str, str],
    folder: Path,
    plan: Plan,
) -> Run:
    # -P keeps the folder, which may hold a torch/, off the path.
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-p", "flexfork.testing.watch_plugin"]
    with scratch_folder() as scratch:
        write_tree(
            scratch, {PLAN_FILE: json.dumps(asdict(plan)).encode(), OUTCOMES_FILE: b""}
        )
        command += [f"--flexfork-watch={scratch}", *arguments]
        done = jobs.run(command, env, folder, scratch / OUTCOMES_FILE)
        # A process that is killed may leave half a line.
        lines = (scratch / OUTCOMES_FILE).read_text().split("\n")[:-1]
    outcomes = {test: Outcome(*rest) for test, *rest in map(json.loads, lines)}
    end = Outcome("crashed", f"the process ended with status {done.status}")
    if done.hung:
        end = Outcome("hung", f"nothing ended for {jobs.hang_seconds:g} s")
    outcomes = {
        t: end if seen.kind == "started" else seen for t, seen in outcomes.items()
    }
    return Run(done.status, done.log, outcomes)
