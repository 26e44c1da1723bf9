"""The builds of the engine: one for each torch release, in the package or in the user's cache. It needs no torch."""

import importlib.metadata
import os
import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile


def name_for(torch_version: str) -> str:
    """The CPU and CUDA builds of a minor release have one binary interface. A nightly or a vendor's has its own."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+(cpu|cu\d+|rocm[\d.]+|xpu))?", torch_version)
    return "_torch_" + re.sub(r"\W", "_", release[1] if release else torch_version)


def cache(version: str) -> pathlib.Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(root, "freebench", version, sysconfig.get_config_var("SOABI"))


def build(version: str) -> pathlib.Path:
    """Compiles the engine for this interpreter's torch, and returns its folder in the cache."""
    source = pathlib.Path(__file__).with_name("_source.tar.gz")
    if not source.exists():
        raise ValueError("build: this freebench runs from a checkout; run `make build` there")
    cache(version).mkdir(parents=True, exist_ok=True)
    print(f"Building for torch {importlib.metadata.version('torch')}; it takes some minutes.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=cache(version)) as target:
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-cache-dir",
            "--target",
            target,
            str(source),
        ]
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise ValueError(
                "build: pip failed, as above. It needs a C++20 compiler, and the build's packages from PyPI"
            )
        (made,) = pathlib.Path(target, "freebench").glob("_torch_*")
        shutil.rmtree(cache(version) / made.name, ignore_errors=True)
        return made.rename(cache(version) / made.name)
