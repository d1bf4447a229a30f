"""`grout.report`: a row for each loop, with what the compiler decided about it."""

import functools
import importlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import grout
from grout._catalogue.checking.attempt import attempt
from grout._catalogue.proofs.programs import programs
from grout._report import record, session
from grout._report.rows import joined
from support.reports import assert_agrees_with_lowering

once = pytest.mark.once
X = jax.ShapeDtypeStruct((20, 16), np.float32)
on_gpu = functools.partial(grout.report, platform="cuda")


@jax.jit
def neuron(x):
    return lax.scan(lambda v, x: (jnp.tanh(v + x),) * 2, x[0], x)[1]


def spectra(x):
    return lax.fori_loop(0, 9, lambda _, h: jnp.fft.fft(neuron(h)).real, x)


def skewed(x):
    return lax.associative_scan(lambda p, q: 0.9 * p + 0.1 * q, x)


def line_in(function):
    code = getattr(function, "__wrapped__", function).__code__
    return max(line for *_, line in code.co_lines() if line)


def paths(row):
    return [run.path for run in row.forward], [run.path for run in row.backward]


def test_a_gradient_agrees_with_the_lowered_module_and_with_a_second_report(stock):
    def model(x):
        x = spectra(skewed(x))
        return lax.associative_scan(jnp.add, jnp.sin(x)).sum()

    program = jax.value_and_grad(model)
    report = assert_agrees_with_lowering(program, X, files="test_rows")
    assert [(row.kind, row.location.line, row.steps, *paths(row)) for row in report.rows] == [
        ("associative_scan", line_in(skewed), 20, ["tree"], ["tree"]),
        ("fori_loop", line_in(spectra), 9, ["xla"], ["xla"]),
        ("scan", line_in(neuron), 20, ["kernel"], ["kernel"]),
        ("associative_scan", line_in(model), 20, ["kernel"], ["kernel"]),
    ]
    assert {"add", "tanh"} <= set(report.rows[2].forward[0].fused)
    assert report.rows[2].forward[0].carry == ("f32[16]",)
    assert report.fixes == ("layers", "loops", "scan")
    assert on_gpu(program, X) == report


@once
def test_nested_loops_are_part_of_the_kernel_unless_hoisted(stock):
    @jax.jit
    def settle(h):
        return lax.while_loop(lambda h: h > 1, jnp.sqrt, h)

    def program(x):
        def step(h, row):
            fixed = lax.fori_loop(0, 99, lambda _, y: jnp.sin(y), x[0, 0])
            return settle(h + row[0] + fixed), None

        return settle(lax.scan(step, 0.0, x)[0])

    rows = assert_agrees_with_lowering(program, X, files="test_rows").rows
    assert [(row.kind, row.steps, paths(row)[0]) for row in rows] == [
        ("scan", 20, ["kernel"]),
        ("fori_loop", 99, ["xla"]),
        ("while_loop", None, ["inner", "kernel"]),
    ]


@once
def test_only_what_is_compiled_has_a_row_and_nothing_runs(stock):
    def program(x):
        jax.eval_shape(skewed, x), neuron(x), skewed(x)
        return jax.pure_callback(pytest.fail, x, x)

    assert on_gpu(program, X).rows == ()


def scanning(step, x, **options):
    return lax.scan(lambda h, x: (step(h, x), h), x[0], x, **options)[1]


def printing(h, x):
    jax.debug.print("{}", h)
    return h + x


def solving(x):
    return jax.scipy.sparse.linalg.cg(lambda v: 2 * v, x)[0]


# The words of a reason, those of its advice, a program, and that program after the edit.
EDITS = {
    "side effects": ("prints", lambda x: scanning(printing, x), lambda x: scanning(jnp.add, x)),
    "`fft`": (
        "out of the body",
        lambda x: scanning(lambda h, x: h + jnp.fft.fft(x).real, x),
        lambda x: scanning(jnp.add, jnp.fft.fft(x).real),
    ),
    "only 20 steps": (
        "`unroll`",
        lambda x: scanning(jnp.add, x, unroll=True),
        lambda x: scanning(jnp.add, x),
    ),
    "slices": (
        "`jax.vmap`",
        lambda x: lax.associative_scan(lambda p, q: p + q * len(p), x),
        lambda x: lax.associative_scan(jax.vmap(jnp.add), x),
    ),
    "not associative": (
        'method="kernel"',
        skewed,
        lambda x: grout.associative_scan(lambda p, q: 0.9 * p + 0.1 * q, x, method="kernel"),
    ),
    "`custom_linear_solve`": (
        "outside",
        solving,
        lambda x: lax.while_loop(lambda x: x[0, 0] > 1, jnp.sqrt, x[:2, :2]),
    ),
}


@once
@pytest.mark.parametrize("words", EDITS)
def test_a_loop_left_alone_has_a_reason_and_an_edit_that_works(words, stock):
    advice, program, edited = EDITS[words]
    (run,), (after,) = (on_gpu(f, X).rows[0].forward for f in (program, edited))
    assert run.path != "kernel"
    assert words in run.reason
    assert advice in run.advice
    assert (after.path, after.advice) == ("kernel", None)


@once
def test_each_platform_has_its_own_answer(stock):
    program = lambda x: jnp.cumsum(lax.associative_scan(jnp.add, neuron(x)), 0)
    found = {
        platform: [row.forward[0].path for row in grout.report(program, X, platform=platform).rows]
        for platform in ("cpu", "tpu")
    }
    assert found == {"cpu": ["cpu", "cpu", "xla"], "tpu": ["xla", "portable", "xla"]}
    (row,) = grout.report(neuron, X, platform="tpu").rows
    assert 'platform="cuda"' in row.forward[0].advice
    assert grout.report(neuron, X) == grout.report(neuron, X, platform=jax.default_backend())


@once
def test_a_derivative_that_does_not_fuse_says_so(stock):
    product = lambda p, q: (p[..., None] + q[..., None, :, :]).max(-2)
    total = lambda x: lax.associative_scan(product, x.reshape(-1, 2, 2)).sum()
    (row,) = on_gpu(jax.value_and_grad(total), X).rows
    assert paths(row) == (["portable"], ["portable"])
    assert "running totals" in row.backward[0].reason
    assert row.location.function.endswith("<lambda>")


@once
def test_an_affine_loop_says_that_it_runs_in_chunks(stock):
    (row,) = on_gpu(lambda x: scanning(jnp.add, x), jax.ShapeDtypeStruct((9999,), "float32")).rows
    assert "in parallel" in row.forward[0].reason


@once
def test_a_symbolic_shape_is_reported_as_an_export(stock):
    (row,) = on_gpu(neuron, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), "float32")).rows
    assert row.steps == "n"
    assert "export_kernels" in row.forward[0].advice


@once
def test_a_sharded_program(stock):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("b",), axis_types=(AxisType.Auto,))
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P(None, "b")))
    rows = on_gpu(lambda x: lax.associative_scan(jnp.add, neuron(x)), x).rows
    assert [paths(row)[0] for row in rows] == [["kernel"], ["kernel"]]


@once
def test_an_installed_package_is_a_library_and_each_call_of_it_has_a_row(tmp_path, monkeypatch):
    (tmp_path / "filters-1.0.dist-info").mkdir()
    source = "import jax\n@jax.jit\ndef smooth(x):\n  return jax.lax.map(jax.numpy.sin, x)"
    (tmp_path / "filters.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    smooth = importlib.import_module("filters").smooth

    def program(x, *, twice):
        x = smooth(x)
        return smooth(x) if twice else x

    first, second = grout.report(program, X, twice=True).rows
    assert [row.location.line - line_in(program) for row in (first, second)] == [-1, 0]
    assert (first.kind, first.library.line, first.library.function) == ("map", 4, "smooth")
    assert "In filters.py:4 (smooth)." in str(grout.report(program, X, twice=False))
    (alone,) = grout.report(smooth, X).rows
    assert (alone.location, alone.library) == (None, first.library)


@once
def test_another_thread_is_not_recorded_and_jax_is_left_as_it_was(stock):
    lower = jax._src.interpreters.mlir.lower_jaxpr_to_module

    def program(x):
        other = threading.Thread(target=lambda: jax.jit(grout.fast(spectra)).lower(X))
        other.start(), other.join()
        return x

    assert grout.report(program, X).rows == ()
    with pytest.raises(ZeroDivisionError):
        grout.report(lambda: 1 / 0)
    assert jax._src.interpreters.mlir.lower_jaxpr_to_module is lower


@once
def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes a function"):
        grout.report(3)
    with pytest.raises(ValueError, match="'h100'"):
        grout.report(neuron, X, platform="h100")


@pytest.mark.parametrize(
    "name",
    ["bitcast-bool-complex", "casts-mosaic", "layout-conversion", "a Mosaic GPU kernel"],
)
def test_a_fix_is_named_only_if_it_acts(name, installed):
    program, parts = {**programs().proofs, **programs().ordinary}[name], []
    jax.clear_caches()
    with session.recording(record.Recorder(parts.append)):
        assert attempt(program, "ran" if program.platform is None else "lowered").result == "works"
    assert joined(parts).fixes == ((name,) if name in programs().proofs else ())


@pytest.mark.gpu
def test_on_a_gpu_the_default_is_what_runs(stock):
    assert grout.report(spectra, X) == assert_agrees_with_lowering(spectra, X, files="test_rows")


@pytest.mark.parametrize("size", [3, 12], ids=["narrow", "wide"])
def test_a_scan_inside_a_loop_goes_by_its_public_name(size):
    step = lambda start, rows: (lax.associative_scan(jnp.matmul, rows @ start)[-1], None)
    spec = jax.ShapeDtypeStruct((50, 64, size, size), np.float32)
    outer, inner = on_gpu(lambda x: lax.scan(step, x[0, 0], x), spec).rows
    assert "`associative_scan`" in outer.forward[0].reason
    assert paths(inner) == (["kernel"], [])
