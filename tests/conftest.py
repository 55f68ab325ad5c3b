import compileall
import gc
import os
from contextlib import closing

import pytest

import minimr
import minimr_plugins
from minimr.util.machine import usable_cores

# Where Python may not write bytecode, each of the tests' many processes would compile all this anew.
for folder in (*minimr.__path__, *minimr_plugins.__path__, os.path.dirname(__file__)):
    compileall.compile_dir(folder, quiet=1)

# Dask's own monitoring would take a twelfth of a core for as long as a cluster is up.
QUIET_DASK = {
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.monitor-interval": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests spend much of their time waiting for other processes."""
    return None if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else usable_cores() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests and their libraries are millions of objects that stay, and that no collection need search."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(5000, 20, 20)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the records of failed runs out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would tell. The tests of what is synced note the calls, and other processes still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def tiny_budgets(monkeypatch):
    """Lets a test make workers spill without millions of records."""
    monkeypatch.setattr("minimr.task.budget.LEAST_MEMORY", 0)


@pytest.fixture(autouse=True)
def never_long_enough_to_keep(monkeypatch):
    """A run that lasts some seconds cuts its tasks and keeps files. That must not depend on the machine's load."""
    monkeypatch.setattr("minimr.resume.reuse.KEEP_AFTER", 3600)


@pytest.fixture(scope="session")
def processes(private_cache):
    # Entering the engine itself would make it the default for every later test's datasets.
    with closing(minimr.Engine(workers=2)) as engine:
        yield engine


@pytest.fixture
def inline():
    return minimr.Engine(workers=0)


@pytest.fixture(scope="session")
def new_dask_cluster(private_cache, tmp_path_factory):
    """Makes a `LocalCluster` that listens on loopback only and has no dashboard."""
    distributed = pytest.importorskip("distributed")

    def new(**options):
        return distributed.LocalCluster(
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
            **{"n_workers": 2, "threads_per_worker": 1, **options},
        )

    with pytest.importorskip("dask").config.set(QUIET_DASK):
        yield new


@pytest.fixture(scope="session")
def dask_cluster(new_dask_cluster):
    with new_dask_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster(dask_cluster):
    with closing(minimr.Engine(cluster=dask_cluster.scheduler_address)) as engine:
        yield engine


@pytest.fixture(params=["inline", "processes", "cluster"])
def engine(request):
    """Tests that take this are the suite that every back end must pass."""
    return request.getfixturevalue(request.param)
