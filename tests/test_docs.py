"""The docs' links lead somewhere, their configs load and their commands run."""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

import jaxtrain
from jaxtrain.planner.cluster import load_cluster
from tests.support import adapters, own, tasks, tiny, vlm, vocabulary
from tests.support.allocator import FAST_ALLOCATOR
from tests.support.tiny import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
TUTORIAL = ROOT / "docs/tutorial.md"
OWN_MODELS = ROOT / "docs/own-models.md"
"""It has a test of its own, which changes no word."""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [re.sub(r"\s+# .*", "", line) for line in lines]


def test_the_config_reference_is_what_make_docs_writes(capsys):
    runpy.run_path(str(ROOT / "scripts/config_reference.py"), run_name="__main__")
    reference = capsys.readouterr().out
    assert reference == (ROOT / "docs/config.md").read_text()
    assert "|  |" not in reference, "a key has no docstring"


def test_links_lead_to_files_and_their_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page, target, anchor)


@pytest.mark.parametrize(("index", "prefix"), [("README.md", "docs/"), ("docs/README.md", "")])
def test_the_readme_and_the_index_lead_to_every_page(index, prefix):
    text, pages = (ROOT / index).read_text(), {*(ROOT / "docs").glob("*.md")} - {ROOT / index}
    assert [page for page in pages if f"({prefix}{page.name}" not in text] == []


@pytest.mark.parametrize(
    ("guide", "source"),
    [
        ("add-family", "jaxtrain/models/families/mistral.py"),
        ("add-optimizer", "jaxtrain/optim/optimizers.py"),
        ("add-kernel", "kernels_pallas/grouped_matmul/api.py"),
    ],
)
def test_a_guide_quotes_its_example_as_the_source_has_it(guide, source):
    (quoted,) = blocks(ROOT / f"docs/{guide}.md", "python")
    assert quoted in re.sub(r'^ *""".*"""\n', "", (ROOT / source).read_text(), flags=re.M)


def test_every_config_on_a_page_loads(tmp_path):
    texts = [text for page in PAGES for text in blocks(page, "yaml")]
    for text in texts:
        tree, path = yaml.safe_load(text), tmp_path / "shown.yaml"
        base = "" if "extends" in tree or "model" in tree else f"extends: {tiny.CONFIG}\n"
        path.write_text(base + text)
        if "links" in tree:
            assert len(load_cluster(str(path)).links) == len(tree["links"])
        elif "pretrained" not in tree.get("model", {}):
            jaxtrain.load_config(path, ["train.steps=1000"])
    assert len(texts) > 10


class Parsed(BaseException):
    pass


@pytest.mark.slow
def test_the_commands_of_benchmarks_and_of_make_are_understood(monkeypatch):
    """They would take hours, or a GPU, to carry out."""

    def stop_after(parse):
        def stop(*arguments):
            raise Parsed(parse(*arguments))

        return stop

    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, stop_after(parse))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("jaxtrain.core.allocator.tune_allocator", lambda: False)
    text = "\n".join(page.read_text() for page in PAGES)
    for call in sorted({*re.findall(r"python -m (benchmarks\.[^`#\n]*)", text)}):
        monkeypatch.setattr(sys, "argv", shlex.split(call))
        source = (ROOT / f"{sys.argv[0].replace('.', '/')}.py").read_text()
        assert "parser.parse_" in source or "kernel.main" in source, "it would really run"
        with pytest.raises(Parsed):
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    for target in {*re.findall(r"(?:^|`|time )make ([\w./-]+)", text, re.M)}:
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)


STAND_INS = {
    r"^.*? (?=jaxtrain |python recipes)": "",  # A cluster's launcher. Other tests have those.
    r"\[key=value \.\.\.\]|(?<= )\[(?=--)|(?<=\w)\](?= |$)": "",
    r"(?<='data\.classes=).*'": "[one, two, three]'",
    r"CONFIG": "my.yaml",
    r"RUN_DIR OUT_DIR --adapter": "runs/lora adapter --adapter",
    r"MODEL": "runs/a",
    r"OUT_DIR": "exported",
    r"(?<=devices )N|(?<=--processes )\d+|(?<=--min-processes )[2-9]": "2",
    r"\$IMAGES": "images",
    r"--prove 1": "--prove 0",
}
SMALL = "model={layers: 2, dim: 32, heads: 8, mlp_dim: 64}"
SMALLER = {
    r"^jaxtrain train llama3.*mesh\.pipeline=4": "model.layers=4",
    r"^jaxtrain (train tiny-moe|.*recipes/.*quickstart|.*quickstart.*recipes/)": "model.layers=1",
    r"^jaxtrain train smollm2-grpo": "grpo.max_tokens=4",
    r"^python recipes/classify\.py classify ": "'model.widths=[8]' train.batch_size=8",
    r"^python recipes/(contrastive|diffusion)": "model.layers=1 train.batch_size=8",
}
"""Overrides for commands whose programs no other test compiles."""


def shrunk(line):
    """The same command on the stand-ins, with 2 steps, and a small model for one of billions."""
    for pattern, replacement in STAND_INS.items():
        line = re.sub(pattern, replacement, line)
    if re.match(r"jaxtrain (train|launch|sweep)|python", line) and "start_from" not in line:
        line += " train.steps=2 eval.max_rows=8"
        line += "" if "run.dir" in line or "smollm2" in line else " run.dir=$(mktemp -d runs/XXXX)"
    if re.match("jaxtrain train llama3", line):
        line += f" '{SMALL}' data.train=corpus/ data.seq_len=32 --cpu-devices "
        line += "1" if "1gpu" in line else "8"
    line += "".join(f" {more}" for pattern, more in SMALLER.items() if re.search(pattern, line))
    if "islands" in line:
        line += " --cpu-devices 2"
    return line + " --prove 0" * bool(re.match("jaxtrain plan(?!.*--prove)", line))


def runnable(page):
    """The page's commands, shrunk: each once, and none with a URL or that the tutorial runs."""
    is_ours = re.compile(r"(^| )(jaxtrain|python recipes/\S+) (?!launch benchmarks)").search
    lines = [shrunk(line) for line in commands(page) if is_ours(line) and page != OWN_MODELS]
    elsewhere = [] if page == TUTORIAL else runnable(TUTORIAL)
    return [line for line in dict.fromkeys(lines) if line not in elsewhere and "://" not in line]


def shell(line, folder):
    env = {k: v for k, v in tiny.users_environment().items() if not k.startswith("WANDB_")}
    env |= {"HF_HUB_OFFLINE": "1", "JAXTRAIN_CACHE": str(folder / "cache"), "HOME": str(folder)}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    env |= FAST_ALLOCATOR
    line = line.replace("/dev/shm", str(folder / "shm"))
    options = {"cwd": folder, "env": env, "capture_output": True, "text": True}
    done = subprocess.run(["sh", "-ec", line], input="Hello\n", **options)
    assert done.returncode == 0, f"{line}\n{done.stderr}"


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """All that the docs' commands name. Published models are folders here, with a tiny one."""
    folder = tmp_path_factory.mktemp("docs")
    for name in ("corpus", "images"):
        (folder / name).mkdir()
    for name in ("corpus.txt", "valid.txt", "test.txt", "input.txt", "corpus/a.txt"):
        (folder / name).write_text(f"The cat sat on {name}. " * 500)
    tiny.write_chats(folder / "chats.jsonl", count=120)
    tiny.write_chats(folder / "pairs.jsonl", count=120, pairs=True)
    sums = (f'{{"question": "What is {n}+2?", "answer": "{n + 2}"}}\n' for n in range(40))
    (folder / "sums.jsonl").write_text("".join(sums))
    own.write_images(folder / "images")
    vocabulary.write_tokenizer(folder)
    shutil.copytree(ROOT / "recipes", folder / "recipes")
    (folder / "my.yaml").write_text(
        "model: {layers: 1, dim: 16, heads: 2, max_positions: 1024}\n"
        "data: {train: corpus.txt, eval: valid.txt, seq_len: 32}\n"
        "train: {steps: 810}\nschedule: {name: constant}\ncheckpoint: {every: 800}\n"
    )
    shell(
        "jaxtrain train my.yaml run.dir=runs/a; cp -r runs/a runs/b; jaxtrain export runs/a base;"
        "mkdir HuggingFaceTB openai-community; cp -r base openai-community/gpt2;"
        "for size in 135M 360M; do cp -r base HuggingFaceTB/SmolLM2-$size-Instruct; done",
        folder,
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.stem)
def test_the_commands_on_a_page_run(page, users_files, tmp_path):
    folder = shutil.copytree(users_files, tmp_path / "user")
    if page.stem == "using":
        tune = "jaxtrain train smollm2-lora data.train=chats.jsonl train.steps=1 run.dir=runs/lora"
        shell(f"cp -r base my-model; {tune}", folder)
    if page.stem == "finetuning":
        adapters.write(folder / "my-adapter", folder / "base")
    if page.stem == "evaluation":
        shutil.copytree(folder / "base", folder / "my-model", dirs_exist_ok=True)
        tasks.write(folder / "tasks", my_task={"like": "choose"})
    if page.stem == "pictures":
        vlm.write("qwen3_vl", folder / "Qwen/Qwen3-VL-2B-Instruct")
        vlm.write_tower("siglip", folder / "google/siglip-base-patch16-224", is_dual=True)
        vlm.picture().save(folder / "cat.jpg")
        for name in ("questions.jsonl", "captions.jsonl"):
            (folder / name).write_text(blocks(page, "json")[0])
    for line in runnable(page):
        shell(line, folder)
