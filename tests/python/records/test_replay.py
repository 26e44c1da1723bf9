import json
from pathlib import Path

import freebench
import pytest
import safetensors.torch
import torch
from freebench._cli import main
from freebench._tools.replay import Reproducer
from helpers import EVERYDAY_FAULTS, command, overflowing, python
from scoring import faults, load
from torch.nn import functional


def reproducer_of(program, **options):
    with freebench.watch(**options) as run:
        _kept = program()
    return Path("freebench-out", run.findings[0].reproducer), run.findings[0]


def steep():
    x = torch.full((4,), 2**-9, dtype=torch.float16, requires_grad=True)
    (x * 1).reciprocal_().backward(torch.ones(4).half())


def dropped():
    x = torch.zeros(256).half()
    x[torch.randperm(256)[:3]] = 60000
    return functional.dropout(x, 0.1)


def lowered():
    with torch.autocast("cpu", torch.float16):
        return functional.linear(torch.full((2, 8), 100.0), torch.full((8, 8), 100.0).T)


@pytest.mark.parametrize(
    ("program", "layer"),
    [
        (lambda: overflowing().expand(3, 2).T.pow(2), "shadow"),
        (lambda: torch.full((3,), 1e5).to(torch.float16, memory_format=torch.contiguous_format), "shadow"),
        (lambda: overflowing().mul_(300.0), "to_cpu"),
        (lambda: overflowing().mul_(300.0), "shadow"),
        (steep, "improve_precision"),
        (dropped, "improve_precision"),
        (lowered, "improve_precision"),
    ],
)
def test_a_replay_gives_the_same_evidence(program, layer):
    file, finding = reproducer_of(program, perturb=layer)
    torch.manual_seed(99)
    (again,) = Reproducer(file, "cpu").replay().findings
    assert (again.kind, again.evidence, again.shape) == (finding.kind, finding.evidence, finding.shape)


def test_every_reproducer_of_the_fault_cases_shows_its_kind():
    replayed = 0
    for path in EVERYDAY_FAULTS:
        case = load(path)
        inputs = case.inputs()
        with freebench.watch(out=path.stem, quiet=True) as run:
            _kept = faults.evaluate(case, case.faulty, inputs)
        for finding in (each for each in run.findings if each.reproducer):
            assert [each.kind for each in Reproducer(Path(path.stem, finding.reproducer)).replay().findings] == [
                finding.kind
            ], path
            replayed += 1
    assert replayed >= 10


def test_the_command_replays_in_a_fresh_process_and_writes_a_plain_script():
    file, _ = reproducer_of(lambda: overflowing().expand(3, 2).T.pow(2))
    done = command("replay", file, "--script", "bug.py")
    assert (done.returncode, done.stderr.splitlines()[0]) == (3, "freebench: the fault is still there")
    assert "import freebench" not in Path("bug.py").read_text()
    assert "[2, 3], [1, 0]" in Path("bug.py").read_text()
    assert python("bug.py").stdout.endswith("torch.float16 [2, 3]: relative error inf, 3 not finite\n")


def rewritten(file, change):
    with safetensors.safe_open(file, "pt") as content:
        metadata = content.metadata()
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    change(metadata, tensors)
    safetensors.torch.save_file(tensors, file, metadata)


def test_a_fault_that_is_gone_exits_0(capsys):
    file, _ = reproducer_of(lambda: overflowing().pow(2))
    rewritten(file, lambda _, tensors: tensors["0"].zero_())
    main(["replay", str(file)])
    assert "the fault is gone" in capsys.readouterr().err


def as_call(metadata, **changes):
    metadata["call"] = json.dumps(json.loads(metadata["call"]) | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-2]), "is truncated"),
        (lambda file: torch.save({}, file), "is not a freebench reproducer"),
        (lambda file: rewritten(file, lambda metadata, _: metadata.pop("freebench_reproducer")), "not a freebench"),
        (lambda file: rewritten(file, lambda metadata, _: metadata.update(freebench_reproducer="2")), "format 2"),
        (lambda file: rewritten(file, lambda metadata, _: as_call(metadata, op="a.b(); c")), "is damaged"),
        (lambda file: rewritten(file, lambda metadata, _: as_call(metadata, op="mine.kernel")), "--import"),
        (lambda file: file.unlink(), "cannot be read"),
    ],
)
def test_a_bad_reproducer_is_named(damage, message, capsys):
    file, _ = reproducer_of(lambda: overflowing().pow(2))
    damage(file)
    with pytest.raises(SystemExit, match="2"):
        main(["replay", str(file)])
    assert message in capsys.readouterr().err


def test_reproducers_are_bounded_in_count_and_bytes():
    x = overflowing()
    with freebench.watch(perturb="to_cpu") as run:
        exec("x.square()\n" * 30, {"x": x})
    assert (len(run.findings), len(list(Path("freebench-out/reproducers").iterdir()))) == (30, 20)
    assert reproducer_of(x.repeat(1000).square, reproducer_size="1kB")[1].reproducer == ""
