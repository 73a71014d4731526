"""Finds what a Python lacks in a folder of wheels.

pip may be absent, and would name only the first wheel that is missing.
"""

import platform
import shlex
import sys
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

# pip takes a platform literally, and these are the ones that wheels are built for.
PLATFORMS = "manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014"


def unpack(requirements: Iterable[str], folder: Path, target: Path) -> list[str]:
    """Put into `target` what is not installed, with all that it needs. Returns what `folder` lacks."""
    waiting, seen, missing = list(map(Requirement, requirements)), set(), []
    while waiting:
        wanted = waiting.pop(0)
        applies = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        if not applies or (name := canonicalize_name(wanted.name)) in seen or _is_installed(wanted):
            continue
        seen.add(name)
        if (wheel := _newest(wanted, folder)) is None:
            missing.append(f"{wanted.name}{wanted.specifier}")
            continue
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
        except zipfile.BadZipFile:  # a copy that broke off
            missing.append(f"{wanted.name}{wanted.specifier}")
            continue
        [unpacked] = metadata.distributions(name=name, path=[str(target)])
        waiting += map(Requirement, unpacked.requires or ())
    return missing


def _is_installed(wanted: Requirement) -> bool:
    try:
        return wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _newest(wanted: Requirement, folder: Path) -> Path | None:
    supported, fitting = set(sys_tags()), {}
    for path in folder.glob("*.whl"):
        try:
            name, version, _, tags = parse_wheel_filename(path.name)
        except InvalidWheelFilename:
            continue
        if name == canonicalize_name(wanted.name) and version in wanted.specifier and tags & supported:
            fitting[version] = path
    return fitting[max(fitting)] if fitting else None


def download_command(requirements: list[str], folder: Path) -> str:
    """For any machine with a network. It fetches wheels for this one, and those that they need."""
    supported = {tag.platform for tag in sys_tags()}
    platforms = (f"{each}_{platform.machine()}" for each in PLATFORMS)
    return shlex.join(
        [
            *("python3", "-m", "pip", "download", "--only-binary=:all:", f"--dest={folder}"),
            "--python-version={}.{}".format(*sys.version_info),
            *(f"--platform={each}" for each in platforms if each in supported),
            *requirements,
        ]
    )
