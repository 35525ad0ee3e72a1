import shutil

import pytest

from release import kept, models


@pytest.fixture(scope="session")
def _models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.write_all(folder)
    return folder


@pytest.fixture(autouse=True)
def _among_the_models(_models, tmp_path, monkeypatch):
    """The fixtures name their models by relative paths. Each test has its own folder and cache."""
    shutil.copytree(_models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=kept.RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of one release's fixtures."""
    return request.param


@pytest.fixture
def facts(release):
    return kept.read(release / "facts.json")
