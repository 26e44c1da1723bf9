"""Prints a torch's version, and where it keeps its headers and libraries, as a CMake list. It does not import it.

The torch is the folder in the first argument, or else this interpreter's.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

package = Path(sys.argv[1]) if sys.argv[1:] else Path(importlib.util.find_spec("torch").origin).parent
# PyPI's torch keeps them in the package, conda-forge's in the environment's prefix.
roots = [package, *package.parents]


def folder_with(folder: str, file: str) -> Path:
    found = next(root / folder for root in roots if (root / folder / file).exists())
    # A library finds its own dependencies relative to the path by which it was loaded, so a link to it will not do.
    return (found / file).resolve().parent if folder == "lib" else found


version = runpy.run_path(str(package / "version.py"))["__version__"]
print(
    version,
    runpy.run_path(str(Path(__file__).parents[1] / "python/freebench/_builds.py"))["name_for"](version),
    folder_with("include", "ATen/core/Tensor.h"),
    folder_with("lib", "libtorch_cpu.so"),
    folder_with("lib", "libtorch_python.so"),
    sep=";",
    end="",
)
