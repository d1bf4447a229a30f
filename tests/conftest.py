import fnmatch
import gc
import itertools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not os.path.exists("/dev/nvidiactl"):
    # Told so, the CUDA plugin loads without CUDA's libraries, and can still compile.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # The programs are tiny, so most of a test's time would go to LLVM's optimizer.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# The collector would spend a tenth of the time walking JAX's caches.
gc.set_threshold(50_000, 20, 100)

import hypothesis
import jax
import pytest

import grout
from grout._jax import absent_gpu, devices, version

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


# CI runs every test on the newest JAX. On older ones it leaves out those that this marks `once`.

# These test grout's planners, its reading of text, and whole programs made of tested parts.
NEWEST_ONLY = (
    "tests/catalogue/test_reading.py::*",
    "tests/cli/test_run.py::*",
    "tests/cli/test_children.py::*",
    "tests/*G80[124]*",
    "tests/layouts/test_planner.py::*",
    "tests/scan/test_examples.py::*",
    "tests/stores/test_plans.py::*",
    "tests/stores/test_simulated.py::*",
    "tests/test_architecture.py::*room*",
)
# Each of these tests takes many programs down one path through JAX, so every fifth case will do.
SCAN_TOPICS = ("accuracy", "api", "bracketing", "derivatives", "kernel", "sharding", "values")
SAMPLED = (
    *(f"tests/scan/test_{topic}.py::*" for topic in SCAN_TOPICS),
    "tests/scan/test_unrolling.py::*",
    "tests/layers/*",
    "tests/loops/*",
    "tests/wide/*",
    "tests/test_proofs.py::*",
    "tests/catalogue/test_entries.py::*",  # `grout check` runs every entry on every release.
)
# These run in full on JAX's own Triton back end. Through grout's, every third case will do.
TRITON = (
    *(f"tests/{folder}/*triton*" for folder in ("casts", "refs", "kernel_ops")),
    "tests/casts/test_atomics.py::*",
    "tests/kernel_ops/test_products.py::*",
)


def matches(item, patterns):
    return any(fnmatch.fnmatch(item.nodeid, pattern) for pattern in patterns)


@pytest.hookimpl(tryfirst=True)  # It must run before `-m` selects.
def pytest_collection_modifyitems(items):
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        on_cpu = [item for item in cases if not item.get_closest_marker("gpu")]
        for index, item in enumerate(on_cpu):
            if matches(item, NEWEST_ONLY + SAMPLED if index % 5 else NEWEST_ONLY):
                item.add_marker("once")
        for index, item in enumerate(item for item in on_cpu if matches(item, TRITON)):
            if index % 3 and not version.has_triton():
                item.add_marker(pytest.mark.skip("it is not in the sample for grout's back end"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache folder. Parallel workers share this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp().parent / "cache"))
        yield


# These run grout's own kernels alone. Pallas's, and stores across a cluster, need a newer card.
OWN_KERNELS = tuple(
    f"tests/{x}" for x in ("scan/", "loops/", "layers/", "wide/", "report/", "test_cards")
)


def pytest_runtest_setup(item):
    why_not = (
        devices.why_no_kernels if item.nodeid.startswith(OWN_KERNELS) else devices.why_no_mosaic
    )
    if item.get_closest_marker("gpu") and (reason := why_not(jax.devices()[0])):
        pytest.skip(f"needs a GPU: {reason}")
    if item.get_closest_marker("compiles") and (reason := absent_gpu.why_cannot_compile()):
        pytest.skip(f"cannot compile for an H100: {reason}")


# Each test names the JAX that it needs. Nothing is undone afterwards, because a change clears
# JAX's caches, and neighbouring tests mostly want the same.


@pytest.fixture
def stock():
    grout.uninstall()


@pytest.fixture
def installed():
    grout.install()


@pytest.fixture
def exact_casts():
    grout.install(exact_casts=True)


@pytest.fixture
def fast():
    grout.install(fast=True)
