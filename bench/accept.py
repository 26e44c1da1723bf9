"""Proves freebench on this machine's accelerator, without a network. Run it in the folder that `make accept` wrote.

It builds against the torch of the Python that runs it, into an environment within this folder, and changes nothing
else. It needs a C++20 compiler, CMake and Python's headers. It exits with 1 if any stage fails.
"""

import argparse
import json
import os
import platform
import signal
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE, BUILD, PYTHON = HERE / "source", HERE / "build", HERE / "environment/bin/python"
MOST_OUTPUT = 50_000
DESCRIBE = """import torch
print("torch", torch.__version__)
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
"""
Stage = tuple[str, list[str | Path], int]
"""A name, a command, and the seconds that it may take."""


def make_environment() -> None:
    """It sees this Python's packages, and pip leaves those alone."""
    venv.create(PYTHON.parents[1], symlinks=True)
    own = next(PYTHON.parents[1].glob("lib/python*/site-packages"))
    outer = [each for each in sys.path if each.endswith("-packages")] or site.getsitepackages()
    (own / "outer.pth").write_text("\n".join(outer) + "\n")


def stages(device: str, imports: list[str], jobs: int) -> tuple[list[Stage], list[Stage]]:
    """Those that the rest cannot do without, and the rest."""
    is_simulated, wheels = device.startswith("sim"), HERE / "wheels"
    install = [
        PYTHON,
        max(wheels.glob("pip-*.whl")) / "pip",
        "install",
        "-q",
        "--no-index",
        "--no-compile",
        "-f",
        wheels,
    ]
    settings = [f"-Cbuild-dir={BUILD}", f"-Ccmake.define.FREEBENCH_DEVELOP={'ON' if is_simulated else 'OFF'}"]
    setting_up: list[Stage] = [
        ("machine", [PYTHON, "-c", DESCRIBE], 120),
        ("packages", [*install, "-r", HERE / "requirements.txt"], 300),
        ("build", [*install, "--no-build-isolation", *settings, "-e", SOURCE], 1800),
    ]
    if is_simulated:  # which needs GoogleTest and Google Benchmark too
        setting_up.append(("simulation", ["cmake", "--build", BUILD, "--target", "freebench_simulated"], 900))
    where = ["--device", device, *(f"--import={each}" for each in imports)]
    tests = ["tests/accelerator", *["tests/python/custom_code/test_triton.py"] * device.startswith("cuda")]
    return setting_up, [
        ("doctor", [PYTHON, "-m", "freebench", "doctor", *where], 300),
        ("tests", [PYTHON, "-m", "pytest", "-q", "--tb=short", f"-n{min(jobs, 8)}", *tests], 900),
        ("fault cases", [PYTHON, "bench/device.py", "faults", *where], 300),
        ("benchmarks", [PYTHON, "bench/device.py", "costs", *where], 600),
    ]


def run(stage: Stage, environment: dict[str, str]) -> dict[str, object]:
    name, command, limit = stage
    start = time.monotonic()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=SOURCE, env=environment, start_new_session=True, **streams) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, KeyboardInterrupt):
                raise
            output = f"{process.communicate()[0]}\nIt was stopped after {limit} seconds."
    seconds = round(time.monotonic() - start)
    print(f"{'ok  ' if process.returncode == 0 else 'FAIL'}  {name}, in {seconds} s", flush=True)
    return {
        "stage": name,
        "passed": process.returncode == 0,
        "seconds": seconds,
        "output": output[-MOST_OUTPUT:].splitlines(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help='"sim" is the simulated accelerator')
    parser.add_argument("--results", type=Path, default=HERE / "results.json")
    chosen = parser.parse_args()
    jobs, is_simulated = len(os.sched_getaffinity(0)), chosen.device.startswith("sim")
    environment = os.environ | {
        "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(str(SOURCE / each) for each in ("tests/accelerator", "bench/cases")),
        "CMAKE_PREFIX_PATH": str(HERE / "libraries"),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "FREEBENCH_BUILD": str(BUILD),
        "FREEBENCH_TEST_DEVICE": "" if is_simulated else chosen.device,
        "HF_HUB_OFFLINE": "1",
    }
    make_environment()
    needed, others = stages(chosen.device, ["simulated"] * is_simulated, jobs)
    results: list[dict[str, object]] = []
    for stage in needed + others:
        results.append(run(stage, environment))
        about = {"format": 1, "device": chosen.device, "python": platform.python_version(), "cores": jobs}
        chosen.results.write_text(json.dumps(about | {"stages": results}, indent=1))
        if stage in needed and not results[-1]["passed"]:
            break
    print(f"results: {chosen.results}")
    return 0 if all(each["passed"] for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
