import gc
import os
import re
import shutil
from pathlib import Path

import hypothesis
import jax
import pytest

from mcsd_jax.kernels import native
from mcsd_jax.kernels.platforms import CPU, Platform
from mcsd_jax.planning import measure
from mcsd_jax.planning.steering import AdaptiveSteering
from tests import drafters, tiny

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(200_000)  # tracing makes many objects, and few cycles
# Nearly all of the suite's time is compilation, so only one lane of CI compiles as users do.
if not os.environ.get("OPTIMISED"):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Every core has a worker.
    _flags = [
        os.environ.get("XLA_FLAGS", ""),
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_gpu_autotune_level=0",
    ]
    if jax.__version_info__ < (0, 11):  # its older code generator compiles three times as fast
        _flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(_flags).strip()
os.environ["MCSD_CACHE_DIR"] = ""
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU

hypothesis.settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--turns", type=int, default=1, help="deal the tests into this many turns")
    parser.addoption("--turn", type=int, default=0, help="the turn to run, modulo --turns")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """It runs after the markers have selected their tests, so that the turns are of equal size."""
    turns = config.getoption("turns")
    items[:] = items[config.getoption("turn") % turns :: turns]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Only a CPU simulates 8 devices. On an accelerator, a test is skipped once it asks for too large a mesh."""
    try:
        return (yield)
    except ValueError as error:
        if jax.device_count() < 8 and re.search(
            r"devices; JAX sees|^Number of devices", str(error)
        ):
            pytest.skip("needs more devices")
        raise


@pytest.fixture
def cpu_shapes(monkeypatch):
    """Gives the host's code a CPU's batch and prefill sizes on any device, for a test that counts on them."""
    monkeypatch.setattr(Platform, "of", staticmethod(lambda _: CPU))


@pytest.fixture(scope="session", autouse=True)
def kernels_built_once(pytestconfig):
    """They alone are kept between runs, under a name that follows their source."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCSD_CACHE_DIR", str(pytestconfig.cache.mkdir("mcsd")))
        native.load()


@pytest.fixture(scope="session")
def kernels():
    """Skips only where the kernels are not meant to run. A compiler that fails on them fails the test."""
    if jax.default_backend() != "cpu" or os.environ.get("MCSD_NATIVE") == "0":
        pytest.skip("the native kernels are for a CPU")
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        pytest.skip("needs a C++ compiler")
    assert native.load()


@pytest.fixture(autouse=True)
def room_for_programs():
    """Every compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    if (mappings := Path("/proc/self/maps")).exists() and mappings.read_bytes().count(
        b"\n"
    ) > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A target and its draft as `transformers` folders, with a byte-level tokenizer."""
    root = tmp_path_factory.mktemp("pair")
    return tiny.write_text_model(root / "target"), tiny.write_text_model(root / "draft", noise=0.25)


@pytest.fixture(scope="session")
def drafter_folder(tmp_path_factory):
    """A DFlash drafter for the target in `folders`."""
    reads = {"target_layer_ids": [-1, 0, 0], "mask_token_id": 3}
    settings = {"vocab_size": 264, "num_target_layers": 1, "dflash_config": reads}
    return drafters.write(tmp_path_factory.mktemp("dflash"), "dflash, z-lab", settings)


@pytest.fixture(scope="session")
def pipeline(folders):
    import mcsd_jax as mcsd

    return mcsd.Pipeline.from_pretrained(*folders, dtype="float32")


@pytest.fixture(scope="session")
def deep_pipeline(tmp_path_factory):
    """With several layers, which a fault in the order of layers or of their caches needs in order to show."""
    import mcsd_jax as mcsd

    root = tmp_path_factory.mktemp("deep")
    pair = (
        tiny.write_text_model(root / f"{noise}", noise, num_hidden_layers=3) for noise in (0.0, 0.1)
    )
    return mcsd.Pipeline.from_pretrained(*pair, dtype="float32")


@pytest.fixture(scope="session", autouse=True)
def steady_measurements():
    """No test depends on a clock: `tree="auto"` sees fixed costs, and an engine never learns its real times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            measure,
            "measure",
            lambda _, drafter, __: tiny.measurement(is_model=bool(drafter.expander.models)),
        )
        observe = AdaptiveSteering.observe
        patch.setattr(
            AdaptiveSteering,
            "observe",
            lambda self, added, tokens, _: observe(self, added, tokens, None),
        )
        yield


@pytest.fixture
def compilations():
    """The names of the programs compiled since the test began."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def mcsd_command(capsys):
    """Runs the command line, and returns its status, stdout and stderr."""
    from mcsd_jax.cli import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
