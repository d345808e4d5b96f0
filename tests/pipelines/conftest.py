import pytest


@pytest.fixture
def private_home(tmp_path_factory, monkeypatch):
    """Keeps unpacked copies out of the real cache."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GRADWIRE_HOME", str(home))
    return home
