import re
import runpy

from tests.support.tiny import ROOT


def test_the_config_reference_is_what_make_docs_writes(capsys):
    runpy.run_path(str(ROOT / "scripts/config_reference.py"), run_name="__main__")
    reference = capsys.readouterr().out
    assert reference == (ROOT / "docs/config.md").read_text()
    assert "|  |" not in reference, "a key has no docstring"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
