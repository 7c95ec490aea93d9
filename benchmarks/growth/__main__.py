"""Growth, fairness, other shapes of work, and capacity. Each writes JSON to benchmarks/out/."""

import argparse
import sys
import traceback

from redis import Redis

from benchmarks import report
from benchmarks.growth import capacity, footprint, sharing, tenfold, untuned
from benchmarks.growth.lab import Check, Lab
from benchmarks.rig import OUT, Rig, Servers
from benchmarks.stats import Figure

GROUPS = {
    "tenfold": tenfold.CHECKS,
    "footprint": footprint.CHECKS,
    "sharing": sharing.CHECKS,
    "untuned": untuned.CHECKS,
    "capacity": capacity.CHECKS,
}


def run(check: Check, servers: Servers, quick: bool) -> list[Figure]:
    with Redis.from_url(servers.env["TOOLBUS_REDIS"]) as redis:
        redis.flushall()  # what earlier checks left in this run's own Redis
    with Rig() as rig:
        lab = Lab(rig, servers, quick)
        figures = list(check(lab))
    report.save(f"growth-{check.__name__}", figures, quick=quick, details=lab.saved)
    return figures


def main() -> None:
    listing = [
        f"  {group}: {' '.join(check.__name__ for check in checks)}" for group, checks in GROUPS.items()
    ]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.growth",
        description=__doc__,
        epilog="\n".join(["groups and their checks:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="groups or checks; all by default")
    parser.add_argument("--quick", action="store_true", help="small sizes, only to see that it works")
    options = parser.parse_args()
    known = GROUPS | {check.__name__: [check] for checks in GROUPS.values() for check in checks}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no {', '.join(unknown)}; --help lists the groups and checks")

    figures, failed = [], []
    with Rig() as rig:
        servers = rig.dev()
        for check in dict.fromkeys(check for name in options.names or GROUPS for check in known[name]):
            print(f"Measuring {check.__name__}", file=sys.stderr)
            (OUT / f"growth-{check.__name__}.json").unlink(missing_ok=True)
            try:
                figures += run(check, servers, options.quick)
            except Exception:  # the other checks are still worth their minutes
                traceback.print_exc()
                failed.append(check.__name__)
    report.show("Quick sizes: these figures prove nothing" if options.quick else "Targets", figures)
    if failed:
        sys.exit(f"FAILED, with no figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
