"""Prints where this interpreter's torch keeps its headers and libraries, as a CMake list."""

from pathlib import Path

import torch

package = Path(torch.__file__).parent
# PyPI's torch keeps them in the package, conda-forge's in the environment's prefix.
roots = [package, *package.parents]


def folder_with(folder: str, file: str) -> Path:
    found = next(root / folder for root in roots if (root / folder / file).exists())
    # A library finds its own dependencies relative to the path by which it was loaded, so a link to it will not do.
    return (found / file).resolve().parent if folder == "lib" else found


print(
    torch.__version__,
    int(torch.compiled_with_cxx11_abi()),
    folder_with("include", "ATen/core/Tensor.h"),
    folder_with("lib", "libtorch_cpu.so"),
    folder_with("lib", "libtorch_python.so"),
    sep=";",
    end="",
)
