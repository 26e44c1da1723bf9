"""What the scorers share. Each has `score(folder, reports)`, which yields the name and the marks of each case."""

import contextlib
import importlib.util
import json
import sys
import tempfile
from pathlib import Path


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def is_culprit(path, finding):
    lines = path.read_text().splitlines()
    return Path(finding.file).name == path.name and "# culprit" in lines[finding.line - 1]


@contextlib.contextmanager
def reported(reports, name):
    """Yields a folder for `out`, and then keeps the report that was written there."""
    with tempfile.TemporaryDirectory() as out:
        yield out
        text = Path(out, "report.json").read_text()
        report = reports[name] = json.loads(text.replace(str(Path(__file__).resolve().parents[1]), "."))
        for finding in report["findings"] + report["notes"]:
            finding["stack"] = [frame for frame in finding["stack"] if not frame["file"].startswith("./scor")]
