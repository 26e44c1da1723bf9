"""Prints where this interpreter's torch keeps its headers and libraries, as a CMake list."""

from pathlib import Path

import torch

package = Path(torch.__file__).parent
# PyPI's torch keeps them in the package, conda-forge's in the environment's prefix.
roots = [package, *package.parents]


def folder_with(folder: str, file: str) -> Path:
    return next(root / folder for root in roots if (root / folder / file).exists())


print(
    torch.__version__,
    int(torch.compiled_with_cxx11_abi()),
    folder_with("include", "ATen/core/Tensor.h"),
    folder_with("lib", "libtorch_cpu.so"),
    folder_with("lib", "libtorch_python.so"),
    sep=";",
    end="",
)
