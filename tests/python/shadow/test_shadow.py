import copy
import ctypes
import queue

import freebench
import pytest
import torch
from helpers import line_of, overflowing
from torch import nn
from torch.nn import functional


def watched(program, *arguments, **options):
    with freebench.watch(**options) as run:
        kept = program(*arguments)
    assert run.coverage.failed == {}
    return run, kept


def rotate(x, dtype):
    positions = torch.arange(len(x)).to(dtype)  # culprit
    angles = positions * 0.5
    waves = angles.cos()  # grows
    return (waves * x).tanh() + x


def test_one_finding_names_the_origin_the_path_and_the_true_error():
    x = torch.randn(2048)
    run, result = watched(rotate, x, torch.bfloat16)

    (finding,) = run.findings
    exact = rotate(x.double(), torch.float64)
    assert (finding.kind, finding.line, finding.reached) == ("rounding", line_of(rotate), ("kept tensor",))
    assert [(step.role, step.line) for step in finding.path] == [
        ("origin", line_of(rotate)),
        ("grew", line_of(rotate, "# grows")),
    ]
    assert finding.error == pytest.approx(float((result - exact).norm() / exact.norm()), rel=1e-6)
    assert watched(rotate, x, torch.float32)[0].findings == []


def test_an_error_that_reaches_nothing_and_a_deliberate_infinity_are_notes():
    def program(x):
        discarded = torch.where(x > 0, x, x.exp())
        return discarded, x.masked_fill(x > 0, -torch.inf), (x < 0).half().log()[None].softmax(-1)

    run, _ = watched(program, torch.tensor([-1.0, 100.0]).half())
    assert run.findings == []
    assert {note.api.split(".")[1] for note in run.notes} == {"exp", "masked_fill", "log"}
    assert all(note.severity == "note" and note.advice.startswith("Not a fault") for note in run.notes)


@pytest.mark.parametrize(
    ("use", "reached"),
    [
        (lambda y: y.sum().item(), "value read"),
        (lambda y: y.tolist(), "value read"),
        (lambda y: y.float().to_sparse(), "unchecked call"),
        (lambda y: WEIGHT.add_(y), "weight"),
        (lambda y: (y * torch.ones(2, requires_grad=True)).sum(), "loss"),
    ],
)
def test_what_an_error_reached_is_named(use, reached):
    WEIGHT.zero_()
    run, _ = watched(lambda: use(overflowing().square()))
    assert [reached in finding.reached for finding in run.findings] == [True]


WEIGHT = torch.zeros(2)


def test_the_first_nan_is_the_only_finding_though_it_spreads_over_the_steps():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def program():
        for _ in range(4):
            model(torch.randn(8, 4)).sum().backward()
            (model.weight * 0).sqrt().sum().backward()
            optimizer.step()

    run, _ = watched(program)
    assert model.weight.isnan().any()
    assert {(each.kind, each.stage, each.step) for each in run.findings} == {("nan", "backward", 0)}
    assert all(each.wide_run_shares_it for each in run.findings)


def test_a_nan_is_found_though_the_twin_has_others():
    def program(a, b, c):
        gap = a + b - c
        return gap / gap  # culprit

    # In bfloat16 the first gap is zero, and in float64 the second.
    rows = torch.tensor([[1, 2**-12, 1], [1, 2**-12, 1 + 2**-12], [1, 1, 1]]).repeat(8, 1)
    operands = rows[:, 0].bfloat16(), rows[:, 1].bfloat16(), rows[:, 2]
    run, result = watched(program, *operands)
    exact = program(*(each.double() for each in operands))
    assert (result.isnan()[:3].tolist(), exact.isnan()[:3].tolist()) == ([True, False, False], [False, True, False])
    assert [(each.error, each.path[-1].line) for each in run.findings] == [(float("inf"), line_of(program))]


def test_a_deep_copy_has_the_twin_of_its_original():
    def program(x):
        table = (1 / torch.arange(1, 65)).bfloat16()
        other = copy.deepcopy(table)
        return x * table - x * other, other

    run, (_, other) = watched(program, torch.randn(64))
    exact = 1 / torch.arange(1, 65).double()
    assert (run.findings, run.accuracy[0].lower_bound) == ([], ())
    run, _ = watched(lambda: (copy.deepcopy((1 / torch.arange(1.0, 65)).bfloat16()) * 4096.0).float().cos())
    truth = (exact * 4096).cos()
    error = ((other * 4096).float().cos() - truth).norm() / truth.norm()
    assert run.findings[0].error == pytest.approx(float(error), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "is_found"), [(1e-3, True), (1, False)])
def test_an_eps_that_comes_from_the_dtype_counts_unless_it_guards_zeros(dtype, size, is_found):
    def program(x):
        length = x.norm(dim=1, keepdim=True) + torch.finfo(x.dtype).eps  # culprit
        unit = x / length
        unit.backward(weights.to(x.dtype))
        return unit

    x, weights = (size * torch.randn(32, 16)).to(dtype), torch.randn(32, 16)
    x[3] = 0
    run, result = watched(program, x.clone().requires_grad_())
    exact = program(x.double().requires_grad_())
    assert ((result - exact).norm() > 0.1 * exact.norm()) == is_found
    assert [each.line for each in run.findings] == [line_of(program)] * is_found


@pytest.mark.parametrize("floor", [lambda info: info.eps**2, lambda info: info.tiny], ids=["eps squared", "tiny"])
@pytest.mark.parametrize(("size", "is_found"), [(3e-7, True), (1, False)])
def test_a_smaller_floor_from_the_dtype_counts_where_it_binds(floor, size, is_found):
    def program(x):
        return x.clamp_min(floor(torch.finfo(x.dtype))).log()  # culprit

    x = (size * (1 + torch.rand(256))).half()
    run, result = watched(program, x)
    assert ((result - program(x.double())).abs().max() > 0.1) == is_found
    assert [each.line for each in run.findings] == [line_of(program)] * is_found


def test_a_nan_in_the_data_is_reported_where_it_comes_in():
    x = torch.tensor([1.0, torch.nan])
    run, _ = watched(lambda: (x * 2).exp().sum().item())
    assert [(each.api, "already held NaN" in each.evidence) for each in run.findings] == [("aten.mul.0.forward", True)]


def test_twins_are_shared_by_views_and_follow_writes_in_place():
    def program():
        whole = torch.zeros(4, 2).half()
        whole[1].add_(overflowing()).mul_(300)
        return whole.T[1].div(300)

    run, _ = watched(program)
    assert [(each.api, each.kind) for each in run.findings] == [("aten.mul_.0.forward", "overflow")]


@pytest.mark.parametrize("how", ["numpy", "pointer", "bits", "random"])
@pytest.mark.parametrize("handler", ["check", "fix"])
def test_a_write_behind_the_dispatchers_back_refreshes_the_twin(how, handler):
    def program():
        x = torch.ones(5000) / 3
        if how == "numpy":
            x.numpy()[4321] = 1e4
        elif how == "pointer":
            ctypes.c_float.from_address(x.data_ptr() + 4 * 17).value = 1e4
        elif how == "bits":
            x.view(torch.int32)[100:2000] += 1 << 26
        else:
            x[:10].uniform_(1e3, 1e4)
        return x, x * 2

    run, (x, doubled) = watched(program, handler=handler)
    assert (run.findings, run.notes) == ([], [])
    assert torch.equal(doubled, x * 2)
    assert x.max() > 50


def test_a_flipped_decision_counts_only_if_it_changes_a_result():
    scores, values = 1 + torch.rand(512, 16) / 50, torch.randn(16)

    def best(pick):
        rounded = scores.bfloat16()
        return pick(rounded, rounded.argmax(-1))

    (finding,) = watched(best, lambda _, chosen: values[chosen])[0].findings
    assert [step.api.split(".")[1] for step in finding.path] == ["to", "argmax", "index"]
    assert watched(best, lambda rounded, chosen: rounded.gather(1, chosen[:, None]))[0].findings == []


def test_a_few_ruined_rows_of_a_large_tensor_are_found():
    x = torch.rand(4096, 512).add(1).half()
    x[77] *= 1e-4
    ruined = watched(lambda: x * 1e-4 * 1e4 + (x < 0.5))[0]
    assert ruined.findings == []  # the lost row is next to nothing here
    (finding,) = watched(lambda: x * 1e-4 * 1e4 / x)[0].findings
    assert finding.kind == "underflow"


def descend(weight, style, steps=4):
    master, lost = weight.float(), torch.zeros_like(weight)
    update = torch.full_like(weight, 2**-11)
    with freebench.watch() as run:
        for _ in range(steps):
            if style == "in place":
                weight.add_(update)
            elif style == "foreach":
                torch._foreach_add_([lost, weight], [lost, update])
            elif style == "copied":
                weight.copy_(weight + update)
            elif style == "replaced":
                weight.data = weight + update
            elif style == "master copy":
                weight.copy_(master.add_(update))
            else:
                before = weight.clone()
                weight.add_(lost.add_(update))
                lost.add_(before - weight)
            run.step()
    return run


@pytest.mark.parametrize("style", ["in place", "foreach", "copied", "replaced", "master copy", "kahan"])
def test_an_update_that_is_absorbed_step_after_step_is_found(style):
    findings = descend(torch.rand(256).add(1).bfloat16(), style).findings
    expected = [] if style in ("master copy", "kahan") else [("absorption", 1.0)]
    assert [(each.kind, each.error) for each in findings] == expected
    assert descend(torch.rand(256).add(1), style).findings == []


@pytest.mark.parametrize(("activation", "kinds"), [(1.0, []), (1e5, ["overflow"])])
def test_a_loss_scalers_overflow_is_no_alarm_but_an_activations_is(activation, kinds):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with freebench.watch(model) as run:
        for _ in range(12):
            with torch.autocast("cpu", torch.float16):
                loss = functional.cross_entropy(model(torch.randn(4, 8)) * activation, torch.arange(4))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**22
    assert sorted({finding.kind for finding in run.findings}) == kinds
    assert kinds or any("loss scaler" in note.advice for note in run.notes)


@torch.library.custom_op("subject::racy_sum", mutates_args=())
def racy_sum(x: torch.Tensor) -> torch.Tensor:
    """Adds its rows in another order each time, as atomic additions do."""
    CALLS.put(None)
    return sum(x.roll(CALLS.qsize(), 0)).clone()


CALLS = queue.SimpleQueue()  # like the hardware, it is no state that freebench can see


def test_a_repeat_finds_a_nondeterministic_kernel():
    x = torch.randn(16, 64)
    assert [each.kind for each in watched(racy_sum, x.bfloat16())[0].findings] == ["nondeterministic"]
    assert watched(racy_sum, x)[0].findings == []


@pytest.mark.parametrize(("size", "kinds"), [(4, []), (12, ["ill_conditioned"])])
def test_input_noise_finds_what_float64_itself_gets_wrong(size, kinds):
    index = torch.arange(size, dtype=torch.float64)
    hilbert = 1 / (index[:, None] + index + 1)
    run, _ = watched(torch.linalg.solve, hilbert, hilbert.sum(1))
    assert [each.kind for each in run.findings] == kinds


@pytest.mark.parametrize(("probability", "kinds"), [(1e-3, []), (1e-15, ["inaccurate_kernel"])])
def test_a_backward_that_is_not_the_slope_is_found(probability, kinds):
    p = torch.full((64,), probability, requires_grad=True)  # the backward floors p (1 - p) at 1e-12
    run, _ = watched(lambda: functional.binary_cross_entropy(p, torch.ones(64)).backward())
    assert [each.kind for each in run.findings] == kinds


def test_dropout_that_returns_its_mask_keeps_the_trail():
    x = overflowing().repeat(32)
    run, _ = watched(lambda: torch.native_dropout(x.square(), 0.25, True)[0].float().nan_to_num(0, 0).sum().item())
    assert [each.reached for each in run.findings] == [("value read",)]


@pytest.mark.parametrize("layer", ["shadow", "improve_precision"])
@pytest.mark.parametrize(
    ("tolerance", "flagged"),
    [(None, []), (1e-4, ["exp", "sin"]), ({"exp": 1e-4}, ["exp"]), ("0.01%, exp=0.5", ["sin"])],
)
def test_the_tolerance_can_be_set_for_all_operators_or_some(layer, tolerance, flagged):
    x = torch.randn(256).bfloat16()
    run, _ = watched(lambda: (x.exp(), x.sin()), perturb=layer, tolerance=tolerance)
    assert sorted(each.api.split(".")[1] for each in run.findings) == flagged


@pytest.mark.parametrize("layer", ["add_noise", "bit_noise"])
def test_noise_measures_amplification(layer):
    x = torch.linspace(0.011, 0.02, 256).bfloat16()
    assert watched(torch.sqrt, x, perturb=layer)[0].findings == []
    (finding,) = watched(torch.sub, x, x * 0.99, perturb=layer)[0].findings
    assert finding.kind == "ill_conditioned"
    assert "times the perturbation" in finding.evidence


@pytest.mark.parametrize(
    ("ignore", "silenced"),
    [
        (f"test_shadow.py:{line_of(rotate)}", True),
        ("shadow/test_*.py op=to kind=rounding", True),
        (f"test_shadow.py:{line_of(rotate) + 1}", False),
        ("op=to kind=overflow", False),
        ("module=encoder", False),
    ],
)
def test_a_known_finding_can_be_silenced(ignore, silenced):
    run, _ = watched(rotate, torch.randn(2048), torch.bfloat16, ignore=[ignore])
    assert (len(run.findings), len(run.notes)) == ((0, 1) if silenced else (1, 0))


@pytest.mark.parametrize(("dtype", "expected"), [("auto", 2**-30), ("float64", 2**-30), ("float32", 0)])
def test_the_twins_have_the_chosen_dtype(dtype, expected):
    x = torch.tensor(2**-30)
    assert watched(lambda: x + 1 - 1, twin_dtype=dtype, handler="fix")[1] == expected


def test_twins_are_freed_with_their_tensors():
    def program(x):
        for _ in range(200):
            x = x.flip(0)
        return x

    assert watched(program, torch.ones(10_000), twin_memory="4MB")[0].memory.on_disk == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "ratio"}, "set perturb to a layer"),
        ({"tolerance": "tight"}, "tolerance: expected a relative error .* got 'tight'"),
        ({"tolerance": -1}, "tolerance: .*above 0"),
        ({"twin_memory": "4 pints"}, "twin_memory: expected a size"),
        ({"ignore": "model.py:x"}, "ignore: 'model.py:x' names no source lines"),
        ({"ignore": "kind=bad"}, "unknown kind 'bad'"),
        ({"lines": "a.py:9-3"}, "lines: 'a.py:9-3'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        freebench.watch(**options)
