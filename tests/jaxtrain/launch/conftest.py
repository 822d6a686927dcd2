import pytest

from tests.support.launcher import FAKE, Launcher


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(*arguments, **options):
        started.append(Launcher(tmp_path, arguments, **options))
        return started[-1]

    yield start
    for launcher in started:
        launcher.process.kill()
        launcher.process.wait()


@pytest.fixture
def fake(launch, tmp_path):
    """Launches the fake recipe, with a plan for each attempt. Later flags override earlier ones."""

    def start(*plans, flags="", **options):
        flags = f"--processes 2 --backoff 0 {flags}".split()
        return launch(FAKE, tmp_path, *plans, *flags, **options)

    return start
