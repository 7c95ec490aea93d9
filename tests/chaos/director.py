"""Plans the faults, and runs them against a fleet under load."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random

from tests.chaos.faults import FAULTS
from tests.chaos.history import Episode
from tests.chaos.stack import Stack, together
from tests.servers import wait_for

# The checker blames these for unknown outcomes only when they come alone, so each stage has them so.
_JUDGED_ALONE = ("executor-killed", "rolling-restart")


@dataclass(frozen=True)
class Options:
    seed: int = 1
    rate: float = 300  # calls a second, while nothing holds them up
    lease: float = 8
    toolbox: str = "tests.chaos.toolbox:tools"


def plan(seed, modes, brokers, faults, only=()):
    """For each kind of Redis its episodes: every fault alone, then mixtures, until there are `faults`."""
    random = Random(seed)
    usable = [f for f in FAULTS.values() if f.brokers <= brokers and (not only or f.name in only)]
    fitting = {mode: [fault for fault in usable if mode in fault.modes] for mode in modes}
    stages = {mode: [] for mode in modes if fitting[mode]}

    def size(mode):
        return sum(map(len, stages[mode]))

    def wanted():
        return faults - sum(map(size, stages))

    for fault in sorted(random.sample(usable, len(usable)), key=lambda fault: len(fault.modes)):
        if wanted() > 0 and (places := [mode for mode in stages if mode in fault.modes]):
            stages[min(places, key=size)].append([fault.name])
    for mode, name in product(stages, _JUDGED_ALONE):
        if wanted() > 0 and FAULTS[name] in usable and [name] not in stages[mode]:
            stages[mode].append([name])
    mixed = Counter()
    while stages and wanted() > 0:
        mode, by_target = min(stages, key=size), {}
        shuffled = random.sample(fitting[mode], len(fitting[mode]))
        for fault in sorted(shuffled, key=lambda fault: (mixed[fault.name], len(fault.modes))):
            by_target.setdefault(fault.target, fault.name)
        stages[mode].append(list(by_target.values())[: random.choice([2, 3, 3])])
        mixed.update(stages[mode][-1])
    for episodes in stages.values():
        random.shuffle(episodes)
    return stages


def run_stage(folder, kafka, mode, episodes, calls, options, say=print):
    """Give the history of one fleet that goes through these episodes, and at least this many calls."""
    folder.mkdir(parents=True)
    with Stack(folder, kafka, mode, options) as stack:
        for number, names in enumerate(episodes):
            # Calls that the faults leave to be made are spread between them.
            share = calls * (number + 1) // (len(episodes) + 1)
            _let_flow(stack, max(share, stack.calls() + options.rate))
            start = time.time()
            seeds = (Random(f"{options.seed} {mode} {number} {name}") for name in names)
            together(
                *(partial(_inject, stack, *each, len(names) > 1) for each in zip(names, seeds, strict=True))
            )
            stack.wait_calm()
            stack.history.episodes.append(Episode(names, start, time.time()))
            say(f"{mode}: {' + '.join(names)} ({time.time() - start:.0f} s, {stack.calls():,} calls so far)")
        _let_flow(stack, max(calls, stack.calls() + options.rate))
        return stack.finish()


def _inject(stack, name, random, mixed):
    time.sleep(random.uniform(0, 2) if mixed else 0)
    FAULTS[name].inject(stack, random)


def _let_flow(stack, calls):
    seconds = 120 + 10 * calls / stack.options.rate
    wait_for(lambda: stack.calls() >= calls, f"{calls:.0f} calls to be made", seconds)
