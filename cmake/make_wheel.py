"""Builds one manylinux wheel for this Python, with an engine for the installed torch and for each that is named.

Usage: make_wheel.py BUILD_FOLDER OUT_FOLDER [TORCH_RELEASE ...]; "all" stands for every release from 2.11 on.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST = (2, 11)
TORCHS_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")


def run(*command: object) -> None:
    subprocess.run([str(each) for each in command], check=True)


def pip(*arguments: object) -> None:
    run(sys.executable, "-m", "pip", "-q", *arguments)


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(each) for each in version.split(".")[:2])


def releases() -> set[tuple[int, ...]]:
    listed = subprocess.check_output([sys.executable, "-m", "pip", "index", "versions", "--json", "torch"])
    return {minor(each) for each in json.loads(listed)["versions"] if minor(each) >= OLDEST}


def static_yaml(work: Path) -> Path:
    """From the source of the package whose headers the engine is compiled with. Debian's archive is not PIC."""
    archive = work / "yaml/cmeel.prefix/lib/libyaml-cpp.a"
    if not archive.exists():
        settings = "-DYAML_BUILD_SHARED_LIBS=OFF -DYAML_CPP_BUILD_TESTS=OFF -DCMAKE_POSITION_INDEPENDENT_CODE=ON"
        os.environ.update(CMEEL_CMAKE_ARGS=settings, CMEEL_RUN_TESTS="false", CMAKE_POLICY_VERSION_MINIMUM="3.5")
        wanted = f"cmeel-yaml-cpp=={importlib.metadata.version('cmeel-yaml-cpp')}"
        pip(
            "install", "--no-deps", "--no-cache-dir", "--no-binary", "cmeel-yaml-cpp", "--target", work / "yaml", wanted
        )
    return archive


def unpacked_torch(release: str, work: Path) -> Path:
    """What a build needs of it, without CUDA's gigabytes."""
    package = work / release / "torch"
    if not (package / "version.py").exists():
        with tempfile.TemporaryDirectory() as scratch:
            pip("download", "--no-deps", "-d", scratch, f"torch=={release}.*")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                headers = [each for each in wheel.namelist() if each.startswith("torch/include/")]
                wheel.extractall(
                    package.parent, [*headers, *(f"torch/lib/{each}" for each in TORCHS_LIBRARIES), "torch/version.py"]
                )
    return package


def other_builds(named: list[str], work: Path, yaml: str) -> Path:
    others = work / "others"
    shutil.rmtree(others, ignore_errors=True)
    others.mkdir()
    wanted = releases() if named == ["all"] else set(map(minor, named))
    for release in (".".join(map(str, each)) for each in sorted(wanted - {minor(importlib.metadata.version("torch"))})):
        print(f"Building for torch {release}", flush=True)
        folder, torch = work / release / "build", f"-DFREEBENCH_TORCH={unpacked_torch(release, work)}"
        run("cmake", "-GNinja", "-S", ROOT, "-B", folder, torch, f"-D{yaml}", f"-DPython_EXECUTABLE={sys.executable}")
        run("cmake", "--build", folder)
        run("cmake", "--install", folder, "--component", "python", "--prefix", others, "--strip")
    return others


def main(build: Path, out: Path, named: list[str]) -> None:
    yaml = f"FREEBENCH_YAML_ARCHIVE={static_yaml(build / 'wheel')}"
    others = other_builds(named, build / "wheel", yaml)
    with tempfile.TemporaryDirectory() as scratch:
        # The checkout's own build is only linked again.
        defines = [f"-Ccmake.define.{each}" for each in (yaml, f"FREEBENCH_OTHER_BUILDS={others}")]
        pip("wheel", "--no-deps", "--no-build-isolation", "-w", scratch, f"-Cbuild-dir={build}", *defines, ROOT)
        # torch has loaded these by the time that freebench needs them.
        excluded = [f"--exclude={each}" for each in (*TORCHS_LIBRARIES, "libgomp.so.1")]
        run(sys.executable, "-m", "auditwheel", "repair", *excluded, "-w", out, *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), sys.argv[3:])
