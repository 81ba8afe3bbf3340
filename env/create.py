"""Install the packages of a ``conda.txt`` into a prefix, with no conda on the machine.

The Makefile runs this in a throwaway virtual environment that holds py-rattler.
"""

from __future__ import annotations

import argparse
import asyncio
import os
from pathlib import Path

import rattler


async def create(prefix: Path, specs: list[str], channel: str) -> None:
    machine = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    cuda = [x.split()[1].removesuffix(".*") for x in specs if x.startswith("cuda-version")]
    if cuda and not any(x.name.normalized == "__cuda" for x in machine):  # such as a login node
        driver = rattler.PackageName("__cuda"), rattler.Version(cuda[0]), rattler.BuildString("0")
        machine.append(rattler.GenericVirtualPackage(*driver))
    records = await rattler.solve([channel], specs, virtual_packages=machine)
    print(f"Installing {len(records)} packages into {prefix}", flush=True)
    await rattler.install(records, target_prefix=prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", type=Path)
    parser.add_argument("--channel", default="conda-forge", help="a name, or a mirror's URL")
    args = parser.parse_args()
    lines = [line.strip() for line in args.specs.read_text().splitlines()]
    specs = [line for line in lines if line and not line.startswith("#")]
    asyncio.run(create(args.prefix.resolve(), specs, args.channel))
    # rattler's threads can still call into Python while it shuts down, which is a segfault.
    os._exit(0)


if __name__ == "__main__":
    main()
