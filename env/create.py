"""Install the packages of a ``conda.txt`` into a prefix, with no conda on the machine.

The Makefile runs this in a throwaway virtual environment that holds py-rattler.
"""

from __future__ import annotations

import argparse
import asyncio
import re
from pathlib import Path

import rattler


def for_cuda(specs: list[str], version: str) -> list[str]:
    """The same versions, in their builds for a GPU."""
    builds = (re.sub(r" cpu\S*$", " cuda*", spec) for spec in specs)
    return [*builds, f"cuda-version {version}.*"]


async def create(prefix: Path, specs: list[str], channel: str, cuda: str | None) -> None:
    machine = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    if cuda and not any(x.name.normalized == "__cuda" for x in machine):  # such as a login node
        driver = rattler.PackageName("__cuda"), rattler.Version(cuda), "0"
        machine.append(rattler.GenericVirtualPackage(*driver))
    specs = for_cuda(specs, cuda) if cuda else specs
    records = await rattler.solve([channel], specs, virtual_packages=machine)
    print(f"Installing {len(records)} packages into {prefix}", flush=True)
    await rattler.install(records, target_prefix=prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", type=Path)
    parser.add_argument("--channel", default="conda-forge", help="a name, or a mirror's URL")
    parser.add_argument("--cuda", help="its version, such as 12 or 12.9; left out, for the CPU")
    args = parser.parse_args()
    lines = [line.strip() for line in args.specs.read_text().splitlines()]
    specs = [line for line in lines if line and not line.startswith("#")]
    asyncio.run(create(args.prefix.resolve(), specs, args.channel, args.cuda))


if __name__ == "__main__":
    main()
