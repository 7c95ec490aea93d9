"""Run a seeded workload through faults on real servers, and hold what happened against the promises."""

import argparse
import logging
import math
import pickle
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.chaos.director import Options, plan, run_stage
from tests.chaos.faults import FAULTS
from tests.chaos.report import report
from tests.chaos.stack import REDIS
from tests.servers import Kafka, backend_name


def arguments():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=Options.seed, help="of the workload and the faults (%(default)s)")
    add("--calls", type=int, default=100_000, help="make at least this many (%(default)s)")
    add("--faults", type=int, default=50, help="inject at least this many (%(default)s)")
    add("--rate", type=float, default=Options.rate, help="calls a second (%(default)s)")
    add("--redis", nargs="+", choices=REDIS, default=list(REDIS), help="a stage for each (all three)")
    add("--brokers", type=int, choices=[1, 3], default=3, help="Kafka's size (%(default)s)")
    add("--only", nargs="+", choices=FAULTS, default=(), metavar="FAULT", help="any of: %(choices)s")
    add("--broken", action="store_true", help="break the ledger on purpose, so that the run fails")
    given = parser.parse_args()
    if given.rate <= 0:
        parser.error("--rate must be above 0")
    stages = plan(given.seed, given.redis, given.brokers, given.faults, given.only)
    if not stages:
        parser.error("none of the faults in --only fits this --redis and --brokers")
    return given, stages


def main():
    given, stages = arguments()
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It reports each broker that a fault killed.
    toolbox = "tests.chaos.broken:tools" if given.broken else Options.toolbox
    options, calls = Options(given.seed, given.rate, toolbox=toolbox), math.ceil(given.calls / len(stages))
    folder, started, say = Path(tempfile.mkdtemp(prefix="chaos-")), time.time(), partial(print, flush=True)
    say(f"Seed {given.seed}, {backend_name()} back end. If the run fails, its logs stay in {folder}")
    histories = []
    with Kafka(folder / "kafka", given.brokers) as kafka:
        for mode, episodes in stages.items():
            histories.append(run_stage(folder / mode, kafka, mode, episodes, calls, options, say))
            (folder / mode / "history.pickle").write_bytes(pickle.dumps(histories[-1]))
    text, passed = report(histories)
    say(f"\n{text} in {time.time() - started:.0f} s")
    if passed:
        shutil.rmtree(folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
