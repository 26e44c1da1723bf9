"""Writes a folder with which bench/accept.py proves freebench on a machine that has no network.

Usage: make_acceptance.py BUILD_FOLDER FOLDER PYTHON_VERSION...
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = Path(sysconfig.get_path("purelib"))
PLATFORMS = ["manylinux2014", "manylinux_2_28"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)


def copy_libraries(build: Path, prefix: Path) -> None:
    """Of Boost, only the parts that this build has read: all of it takes 170 MB."""
    own = PACKAGES / "cmeel.prefix"
    used = set(re.findall(r"include/(boost/[^/\s]+)", output_of("ninja", "-C", build, "-t", "deps")))
    for name in [*used, "boost/hana.hpp", "eigen3/Eigen", "yaml-cpp"]:
        copy(own / "include" / name, prefix / "include" / name)
    for each in own.glob("lib*/libyaml-cpp.so*"):
        copy(each, prefix / "lib" / each.name)
    copy(next(PACKAGES.glob("nlohmann_json/**/nlohmann")), prefix / "include/nlohmann")


def download_wheels(version: str, folder: Path, requirements: Path) -> None:
    machine = sysconfig.get_platform().partition("-")[2]
    platforms = [f"--platform={each}_{machine}" for each in PLATFORMS]
    options = ["-q", "--only-binary=:all:", f"--python-version={version}", *platforms]
    output_of(sys.executable, "-m", "pip", "download", *options, "-d", folder, "-r", requirements)


def requirements() -> list[str]:
    """Those of the package, but for torch; and what the build and the tests on a device need."""
    listed = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    assert listed is not None
    own = [each for each in re.findall(r'"(.+?)"', listed[1]) if not each.startswith("torch")]
    return [*own, "pip", "scikit-build-core", "pybind11>=3", "ninja", "pytest", "pytest-xdist", "transformers"]


def main(build: str, target: str, *versions: str) -> None:
    folder = Path(target).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    for name in output_of("git", "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            copy(ROOT / name, folder / "source" / name)
    copy(ROOT / "bench/accept.py", folder / "accept.py")
    copy_libraries(Path(build), folder / "libraries")
    (folder / "requirements.txt").write_text("\n".join(requirements()) + "\n")
    for version in versions:
        download_wheels(version, folder / "wheels", folder / "requirements.txt")
    print(f"Carry {target} to the other machine, and run `python accept.py` in it with the Python that has torch.")


if __name__ == "__main__":
    main(*sys.argv[1:])
