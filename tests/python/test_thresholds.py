"""Each threshold has a test on each side of it: doubled or halved, it fails tests/rules."""

import re
import subprocess
import sysconfig
from pathlib import Path

from helpers import ROOT

DEFINITION = re.compile(r"inline constexpr double (k\w+)(\[\])? =\s+([^;]+);")
SCALE = """
#include <cstdlib>
inline double scaled(const char* name, double value) {
  const char* factor = std::getenv(name);
  return factor == nullptr ? value : value * std::atof(factor);
}
"""


def test_no_threshold_can_change_unnoticed():
    names = []

    def scaled(name, value):
        names.append(name)
        return f'scaled("{name}", {value})'

    def from_environment(found):
        values = [scaled(f"{found[1]}{index}", each) for index, each in enumerate(found[3].strip("{}").split(","))]
        return f"inline const double {found[1]}{found[2] or ''} = {{{', '.join(values)}}};"

    header = (ROOT / "rules/thresholds.h").read_text()
    Path("rules").mkdir()
    Path("rules/thresholds.h").write_text("#pragma once\n" + SCALE + DEFINITION.sub(from_environment, header))
    sources = [file for folder in ("common", "rules", "tests/rules") for file in (ROOT / folder).glob("*.cpp")]
    Path("all.cpp").write_text("".join(f'#include "{file}"\n' for file in sources))
    boost = Path(sysconfig.get_path("purelib"), "cmeel.prefix/include")
    flags = ["-std=c++20", f"-isystem{boost}", "-I.", f"-I{ROOT}", f"-I{ROOT}/include", "-lgtest", "-lgtest_main"]
    subprocess.run(["c++", "all.cpp", "-o", "tests", *flags], check=True)

    def passes(**environment):
        done = subprocess.run(["./tests", "--gtest_fail_fast"], env=environment, capture_output=True, check=False)
        return done.returncode == 0

    assert passes()
    assert len(names) >= header.count("inline constexpr") > 0
    assert [(name, factor) for name in names for factor in ("0.5", "2") if passes(**{name: factor})] == []
