"""Gathers wheels for a GPU machine that has no network. That machine brings its own torch and NumPy.

Installing them there takes only the standard library, because pip is one of the wheels.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "wheels"
FOR_THE_CHECKS = ("pytest", "pytest-timeout", "pytest-xdist")
# These are large, and are built for the machine's CUDA and for each other.
THE_MACHINES_OWN = {"torch", "numpy"}
# Hydra pins a version that has no wheel on PyPI. It is pure Python, so one that is built here runs anywhere.
BUILT_FROM_SOURCE = {"antlr4-python3-runtime"}
GLIBC_MINOR_VERSIONS = range(17, 29)
LABEL = "made-for.txt"
QUIETLY = ("--quiet", "--disable-pip-version-check")


def this_python():
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def describe(python, machine):
    return f"Python {python} on {machine}"


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*project["dependencies"], *FOR_THE_CHECKS]


def needed_packages(wanted, python, machine):
    """A pip requirement for each package that ``wanted`` leads to on that Python, by name.

    The versions are those installed here. pip's resolver is not used, because it would download torch.
    """
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    found, seen, queue = {}, set(), [(text, "") for text in wanted]
    while queue:
        text, extra = entry = queue.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate(target | {"extra": extra})
        if entry in seen or name in THE_MACHINES_OWN or not applies:
            continue
        seen.add(entry)
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            # Only the other Python needs it.
            found[name] = f"{name}{requirement.specifier}"
            continue
        found[name] = f"{name}=={installed.version}"
        queue += [(text, extra) for text in installed.requires or () for extra in ("", *requirement.extras)]
    return found


def gather(python, machine, folder=FOLDER):
    packages = needed_packages(requirements(), python, machine)
    # The newest pip, because the one here may be older than the other machine's Python.
    packages["pip"] = "pip"
    sources = [packages.pop(name) for name in BUILT_FROM_SOURCE & packages.keys()]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINOR_VERSIONS)]
    target = ["--only-binary=:all:", f"--python-version={python}"]
    target += [f"--platform={name}_{machine}" for name in platforms]
    pip = [sys.executable, "-m", "pip", *QUIETLY]
    # The earlier wheels stay until the new ones are complete.
    with tempfile.TemporaryDirectory() as scratch:
        download = [*pip, "download", "--no-deps", "--dest", scratch, *target, *packages.values()]
        build = [*pip, "wheel", "--no-deps", "--wheel-dir", scratch, *sources]
        if subprocess.run(download).returncode or subprocess.run(build).returncode:
            sys.exit(f"Could not gather the wheels for {describe(python, machine)}: see pip's error above.")
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in Path(scratch).iterdir():
            shutil.move(wheel, folder)
    (folder / LABEL).write_text(describe(python, machine), encoding="utf-8")
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder}: {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, for {describe(python, machine)}.")


def install(target, folder=FOLDER):
    """Installs the wheels into ``target``, without a network, if there are any for this Python.

    All are installed, so that the run has the tested versions whatever the machine has beside torch.
    """
    label = folder / LABEL
    if not label.exists():
        return
    python, machine = this_python(), platform.machine()
    made_for = label.read_text(encoding="utf-8")
    if made_for != describe(python, machine):
        print(
            f"{folder} is not used: it is for {made_for}. To gather wheels for this machine, run this where "
            f"there is a network: make wheels WHEELS_PYTHON={python} WHEELS_MACHINE={machine}",
            flush=True,
        )
        return
    files = sorted(folder.glob("*.whl"))
    pip = [sys.executable, next(folder.glob("pip-*.whl")) / "pip", "--isolated", *QUIETLY]
    options = ["--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore", "--target", target]
    if subprocess.run([*pip, "install", *options, *files]).returncode:
        sys.exit(f"Could not install the wheels in {folder}: see pip's error above, and copy them again.")
    print(f"Installed the {len(files)} wheels in {folder}, for this run only.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.gpu.wheels", description=__doc__)
    parser.add_argument("--python", help="the GPU machine's Python, such as 3.12 (default: this one)")
    parser.add_argument("--machine", help="its processor, x86_64 or aarch64 (default: this one)")
    options = parser.parse_args()
    if options.python and not re.fullmatch(r"3\.\d+", options.python):
        parser.error(f"--python={options.python}: give the major and minor version, such as 3.12")
    gather(options.python or this_python(), options.machine or platform.machine())
