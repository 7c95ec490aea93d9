"""Build Kafka and Redis images from a Debian base, for machines that cannot pull the official ones."""

import argparse
import subprocess
from pathlib import Path

from toolbus.local.programs import kafka_jars

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="an image of Debian 12 or later")
    parser.add_argument("--engine", required=True, choices=["docker", "podman"])
    options = parser.parse_args()
    settings = []
    for name, context in {"kafka": kafka_jars(print), "redis": HERE}.items():
        image = f"localhost/toolbus-test-{name}"
        build = [options.engine, "build", "--network=host", "--build-arg", f"BASE={options.base}"]
        subprocess.run([*build, "-f", HERE / f"Containerfile.{name}", "-t", image, context], check=True)
        settings.append(f"TEST_{name.upper()}_IMAGE={image}")
    print("Use them with: TEST_BACKEND=containers", *settings)


if __name__ == "__main__":
    main()
