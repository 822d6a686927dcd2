import os
import re
import subprocess
import sys

import pytest

from tests.support.tiny import ROOT


def test_a_plain_installation_gets_no_jax_that_is_newer_than_the_tested_one():
    pins = re.findall(r"^jax==([\d.]+)", (ROOT / "constraints/jax-newest.txt").read_text(), re.M)
    assert f'"jax>={pins[0]},<={pins[-1]}"' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_outside_the_checkout(tmp_path, source):
    def run(*command):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip = (sys.executable, "-m", "pip")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(*pip, "install", "--no-deps", "--target", "site", package)

    script = "import kernels_pallas as k, jaxtrain.config.load as j; print(k, j.CONFIGS.bundled())"
    copies = 1 + len(list((ROOT / "configs").glob("*.yaml")))
    assert run(sys.executable, "-c", script).count(str(tmp_path / "site")) == copies
    output = run(tmp_path / "site/bin/jaxtrain", "train", "quickstart", "train.steps=2")
    assert output.startswith("runs/quickstart: step 2  loss ")
    assert "\n\nThe function " in output
    page = run(tmp_path / "site/bin/jaxtrain", "report", "runs/quickstart").strip()
    assert "Gradient norm" in (tmp_path / page).read_text(encoding="utf-8")
