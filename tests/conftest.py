import os
import signal

import platformdirs
import psutil
import pytest

from keras_rl_parallel.runtime.local import LocalProcess

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# These networks take far longer to compile than to train.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


def is_started_by_windows(process):
    return os.name == "nt" and process.cmdline()[0].endswith(("conhost.exe", "explorer.exe"))


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):  # The same under `nohup`.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if config.getoption("numprocesses", None):  # This process only hands the tests out.
        return
    import tensorflow as tf

    # Logical devices can be made only before TensorFlow starts.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 5)
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus if len(gpus) < 4 else ():
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=256)] * -(-4 // len(gpus))
        tf.config.set_logical_device_configuration(gpu, parts)
    tf.config.experimental.enable_tensor_float_32_execution(False)  # Too coarse for exact checks.


@pytest.fixture(autouse=True)
def in_own_folder_and_leaving_no_process(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", cache := str(tmp_path_factory.mktemp("timings")))
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda *_, **__: cache)
    yield
    children = psutil.Process().children(recursive=True)
    assert [each for each in children if not is_started_by_windows(each)] == []


@pytest.fixture(autouse=True)
def processes_only_in_integration_tests(request, monkeypatch):
    def refuse(*arguments):
        pytest.fail("This test starts a process, so it belongs in tests/integration.")

    if "integration" not in request.keywords:
        monkeypatch.setattr(LocalProcess, "__init__", refuse)


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Call it with a count. The logical CPUs from CPU:1 on then pass for so many GPUs."""
    from keras_rl_parallel.common.backend import tf
    from keras_rl_parallel.learner import devices

    def pretend(count):
        names = tuple(each.name for each in tf.config.list_logical_devices("CPU")[1 : 1 + count])
        monkeypatch.setattr(devices, "gpu_names", lambda: names)
        return names

    return pretend


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "integration":
            item.add_marker("integration")
