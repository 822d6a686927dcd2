"""Reads the page back as a person would: Vega draws each spec, and the axes give the values."""

import base64
import hashlib
import json
import math
import os
import subprocess
import sys
from html.parser import HTMLParser
from operator import itemgetter
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import vl_convert

from jaxtrain.core.errors import UserError
from jaxtrain.report.page import write_report
from tests.support.reports import make_run, pipelined_run, steps

ROOT = Path(__file__).parents[3]


class Page(HTMLParser):
    def __init__(self, *folders):
        super().__init__()
        self.builder = TreeBuilder()
        self.path = write_report(list(map(str, folders)))
        self.feed(self.path.read_text(encoding="utf-8").strip())
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag in ("meta", "input"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def table(self, name):
        rows = self.root.find(f".//table[@id='{name}']")
        return [["".join(cell.itertext()).strip() for cell in row] for row in rows]

    def summary(self):
        return dict(zip(*self.table("summary"), strict=True))

    def titles(self):
        return [title.text for title in self.root.findall(".//figcaption/b")]

    def figure(self, title):
        """The first with this title, or the one at this index."""
        return self.root.findall(".//figure")[
            self.titles().index(title) if isinstance(title, str) else title
        ]

    def caption(self, title):
        return "".join(self.figure(title).find("figcaption").itertext())

    def draw(self, title):
        """In place of a colour, a mark gets the words that the legend has for it."""
        ranges = {"category": [f"hue{n}" for n in range(7)]}
        for swatch in self.root.iterfind(".//span[@class]"):
            if swatch.get("class").startswith("swatch "):
                ranges.setdefault(swatch.get("class")[7:-1], []).append(swatch.text)
        spec = json.loads(self.figure(title).find("script").text)
        return Drawing(spec | {"config": {"range": ranges, "mark": {"aria": False}}})

    def points(self, title, layer, run=0, edge="y"):
        """The steps and the values of a run's marks in that layer."""
        drawing = self.draw(title)
        marks = [mark for mark in drawing.marks(layer) if mark["stroke"] == f"hue{run}"]
        marks = [mark for mark in marks if mark.get("strokeDash") != [2, 3]]  # Not the eval line.
        is_log = "log scale" in self.caption(title)
        places = [mark["y"] + (mark["height"] if edge == "y2" else 0) for mark in marks]
        return drawing.read("x", [mark["x"] for mark in marks]), drawing.read("y", places, is_log)

    def heat_map(self, title):
        """Each cell's shade in the legend's words, then the caption and the two axes' labels."""
        drawing = self.draw(title)
        marks = sorted(drawing.marks("boxes"), key=lambda mark: (mark["y"], mark["x"]))
        cells = np.array([mark["fill"] for mark in marks], object)
        labels = ([tick["text"] for tick in drawing.ticks[axis]] for axis in "xy")
        return cells.reshape(len({mark["y"] for mark in marks}), -1), self.caption(title), *labels

    def size(self):
        """In bytes, without Vega, which is the same in every report."""
        return self.path.stat().st_size - len(self.root.find("body/script").text.encode())


class Drawing:
    """The scene graph that Vega makes of a spec."""

    def __init__(self, spec):
        self.spec = spec
        self._all = list(self._walk(vl_convert.vegalite_to_scenegraph(spec)["scenegraph"]))
        axes = (mark["items"] for mark in self._all if mark.get("role") == "axis-label")
        labelled = ([tick for tick in axis if tick["text"]] for axis in axes)
        self.ticks = {
            axis: sorted(ticks, key=itemgetter(axis))
            for axis, ticks in zip("xy", labelled, strict=True)
        }

    def _walk(self, node):
        yield node
        for item in node.get("items", ()):
            yield from self._walk(item)

    def marks(self, layer):
        found = (mark["items"] for mark in self._all if mark.get("name") == f"{layer}_marks")
        return [item for items in found for item in items if item.get("defined", True)]

    def read(self, axis, places, is_log=False):
        there, back = (np.log, np.exp) if is_log else (np.array, np.array)
        values = there([number(tick["text"]) for tick in self.ticks[axis]])
        line = np.polyfit([tick[axis] for tick in self.ticks[axis]], values, 1)
        return back(np.polyval(line, places))


def number(label):
    powers = {"k": "e3", "M": "e6", "B": "e9", "T": "e12", ",": "", "\N{MINUS SIGN}": "-"}
    return float(label.translate(str.maketrans(powers)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_number_is_drawn_where_the_axes_say():
    shapes = {"loss": lambda s: 5 / s**0.5, "lr": lambda s: s * 1e-5, "margin": lambda s: s - 7.5}
    rows = steps(20, **shapes, load=lambda s: [s, 1], note=str, skipped=lambda s: False)
    page = Page(make_run("a", [*rows, {"step": 10, "eval_loss": 3, "eval_margin": -2}]))
    assert page.titles() == ["Loss", "Learning rate", "margin"]
    for title, shape in zip(page.titles(), shapes.values(), strict=True):
        x, y = page.points(title, "line")
        expected = shape(np.arange(1, 21))
        np.testing.assert_allclose(x, np.arange(1, 21), atol=0.02)
        np.testing.assert_allclose(y, expected, atol=np.ptp(expected) / 500)
    np.testing.assert_allclose(page.points("Loss", "dots"), [[10], [3]], atol=0.01)


def test_downsampling_keeps_a_spike_a_dip_and_a_skipped_step():
    odd = {12_345: 9e3, 20_001: 0.1, 30_001: None}
    page = Page(make_run("a", steps(50_000, grad_norm=lambda s: odd.get(s, 1 + s % 3))))
    (x, low), (_, high) = (page.points("Gradient norm", "band", edge=e) for e in ("y", "y2"))
    np.testing.assert_allclose([high.max(), low.min()], [9e3, 0.1], rtol=0.01)
    np.testing.assert_allclose([x[high.argmax()], x[low.argmin()]], [12_345, 20_001], atol=150)
    assert page.points("Gradient norm", "faults")[0] == pytest.approx([30_001], abs=150)
    assert np.median(page.points("Gradient norm", "line")[1]) == pytest.approx(2, rel=0.02)
    assert page.size() < 50_000  # Four fifths of the points are those shown when zoomed in.


def test_a_run_in_progress_is_summed_up_without_its_compilation():
    rows = steps(
        4,
        loss=lambda s: None if s == 4 else 2,
        skipped=lambda s: s == 4,
        tokens=lambda s: 1000 * s,
        tokens_per_second=lambda s: [1, 500, 1000, 2000][s - 1],
        step_seconds=lambda s: 100 if s == 1 else 1,
    )
    rows += [{"step": 2, "eval_loss": 1.5}, {"step": 4, "eval_loss": 1.75}]
    run = make_run("a", rows, train={"steps": 10})
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    page = Page(run)
    assert page.summary() == {
        "Run": "a",
        "Steps": "4 of 10",
        "Last loss": "not finite",
        "Last eval loss": "1.7500",
        "Best eval loss": "1.5000 at 2",
        "Tokens": "4,000",
        "Median tokens/s": "1,000",
        "Time in steps": "0:01:43",
        "Skipped steps": "1",
    }
    assert page.points("Tokens per second", "line")[1] == pytest.approx([500, 1e3, 2e3], abs=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        [],
        [2.5],
        [0, 0],
        [7, 7],
        [None],
        [1, None, 2],
        [1e308, -1e308, 10**400, 1],
        [5e-324, 1e-320],
    ],
)
def test_awkward_values_stay_inside_the_chart(values):
    rows = steps(len(values), **dict.fromkeys(("loss", "lr", "mfu"), lambda s: values[s - 1]))
    page = Page(make_run("a", rows))
    assert page.summary()["Steps"] == str(len(values))
    assert ("Loss" in page.titles()) == bool(values)
    for drawing in map(page.draw, page.titles()):
        assert all(map(is_inside(drawing), drawing.marks("line") + drawing.marks("dots")))


def is_inside(drawing):
    width, height = drawing.spec["width"], drawing.spec["height"]
    return lambda mark: 0 <= mark["x"] <= width and 0 <= mark["y"] <= height


@pytest.mark.parametrize(
    "ends",
    [
        *([1e-9, 2e-4], [1e-200, 1e200], [3e9, 8e12], [1, 31], [1_000_000, 1_000_020]),
        *([0, 8e14 + 1], [-1e300, 1e300], [-3e-7, -1e-7], [0.1, 0.100002], [-5e3, 2e4]),
    ],
    ids=str,
)
def test_ticks_are_few_and_their_labels_exact(ends):
    page = Page(make_run("a", steps(3, loss=lambda s: ends[s // 3])))
    drawing = page.draw("Loss")
    assert all(map(is_inside(drawing), drawing.marks("line")))
    ticks = drawing.ticks["y"]
    assert 2 <= len(ticks) <= 9
    values = np.array([number(tick["text"]) for tick in ticks])
    values = np.log(values) if "log scale" in page.caption("Loss") else values
    places = np.array([tick["y"] for tick in ticks])
    shares = [(each - each[0]) / (each[-1] - each[0]) for each in (values, places)]
    np.testing.assert_allclose(*shares, atol=1e-9)


def test_a_value_between_two_gaps_has_a_dot():
    values = [1, 2, None, 3, None, 4, 5]
    page = Page(make_run("a", steps(7, loss=lambda s: values[s - 1])))
    np.testing.assert_allclose(page.points("Loss", "dots"), [[4], [3]], atol=0.01)
    assert page.points("Loss", "line")[0] == pytest.approx([1, 2, 4, 6, 7], abs=0.01)


def test_runs_are_told_apart_and_their_settings_compared():
    change = {"step": 3, "key": "optimizer.lr", "from": 0.1, "to": 0.2}
    a = make_run("x/run", optimizer={"lr": 0.2, "b1": 0.9}, profile=None, changes=[change])
    b = make_run("y/run", optimizer={"lr": 0.3, "b1": 0.9}, data={"train": [{"path": "p"}]})
    page = Page(a, b, a.resolve())
    assert page.table("differences") == [
        ["Setting", "x/run", "y/run"],
        ["optimizer.lr", "0.2", "0.3"],
        ["data.train.0.path", "—", "p"],
    ]
    assert ["optimizer.b1", "0.9", "0.9"] in page.table("settings")
    assert page.table("changes")[1:] == [["x/run", "3", "optimizer.lr", "0.1", "0.2"]]


def test_ten_runs_each_have_their_own_look():
    rows = [*steps(5, loss=float), {"step": 5, "eval_loss": 1}]
    page = Page(*(make_run(f"r{n}", rows) for n in range(10)))
    assert page.titles() == ["Loss", "Evaluation loss"]
    looks = {(mark["stroke"], *mark["strokeDash"]) for mark in page.draw("Loss").marks("line")}
    assert len(looks) == 10
    assert len({key.get("class") for key in page.root.iterfind(".//label//svg")}) == 10


def test_a_long_run_has_a_closer_look_at_its_later_loss():
    page = Page(make_run("a", steps(100, loss=lambda s: 2 + 8 / s)))
    assert "Loss after step 20" in page.caption(1)
    assert max(number(tick["text"]) for tick in page.draw(1).ticks["y"]) < 2.5


def test_a_run_with_experts_has_their_curves_and_their_latest_load():
    scalars = ("balance_loss", "router_z_loss", "max_load", "idle_experts")
    rows = steps(3, **dict.fromkeys(scalars, float), dropped_tokens=lambda s: 0.0)
    rows[0]["expert_load"] = [[], [10] * 8, [], [10] * 8]
    rows[1]["expert_load"] = [[], [0, 1, 3, 6, 10, 15, 45, 0], [], [9, 9, 9, 9, 9, 9, 9, 27]]
    page = Page(make_run("dense", steps(3, loss=float)), make_run("sparse", rows))
    assert ["".join(name.itertext()).strip() for name in page.root.iter("h3")] == ["sparse"]
    for title in ("Balance loss", "Router z-loss", "Busiest expert's load", "Idle experts"):
        assert page.points(title, "line", run=1)[1] == pytest.approx([1, 2, 3], abs=0.01)
    dropped = page.points("Share of assignments dropped", "line", run=1)[1]
    assert dropped == pytest.approx([0, 0, 0], abs=1e-3)

    even = "0.8 to 1.25"
    latest = [
        ["idle", "under ¼", "¼ to ½", "½ to 0.8", even, "1.25 to 2", "4 or more", "idle"],
        [*[even] * 7, "2 to 4"],
    ]
    cells, caption, experts, layers = page.heat_map("Load at step 2")
    assert (cells.tolist(), experts, layers) == (latest, list("01234567"), ["1", "3"])
    assert "idle: 2 of 16 busiest: expert 6 of layer 1, at 4.50" in caption
    cells, _, when, layers = page.heat_map("Load by step")
    assert cells.T.tolist() == [[even] * 16, latest[0] + latest[1]]
    assert (when, layers) == (["1", "2"], ["layer 1", "layer 3"])


def test_a_dense_run_says_nothing_of_experts():
    page = Page(make_run("a", steps(3, loss=float)))
    assert "expert" not in "".join(page.root.itertext()).lower()


def test_the_largest_model_fits_a_small_page_that_follows_its_least_balanced_layer():
    counts = np.random.default_rng(0).geometric(0.01, (2, 61, 256))
    counts[1, 40, 7:9] = 0, 10**4
    rows = steps(61, expert_load=lambda s: counts[s // 61].tolist())
    page = Page(make_run("a", rows))
    assert np.argwhere(page.heat_map("Load at step 61")[0] == "idle").tolist() == [[40, 7]]
    cells, caption, _, layers = page.heat_map("Load by step")
    assert np.argwhere(cells == "idle").tolist() == [[7, cells.shape[1] - 1]]
    assert layers == ["layer 40"] and "the least balanced 1 of 61 layers" in caption
    assert page.size() < 150_000


def test_thousands_of_loads_are_sampled_evenly():
    page = Page(make_run("a", steps(3000, expert_load=lambda s: [[5, 5 * (s <= 1000)]])))
    cells, _, when, _ = page.heat_map("Load by step")
    assert 24 <= cells.shape[1] <= 48 and when[0] == "1"
    assert np.mean(cells[1] == "idle") == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.filterwarnings("error")
def test_a_malformed_load_is_passed_over():
    malformed = [
        *(None, 3, "<img>", {"<img>": [1]}, [], [[]], [1, 2], ["12"], [[1, 2], [3]], [[[1]]]),
        *([[1, x]] for x in ("2", "<img>", None, -1, math.nan, math.inf, 1e308, 10**400)),
    ]
    loads = [[[1, 2, 3]], [[0, 0]], *malformed]
    page = Page(make_run("a", steps(len(loads), expert_load=lambda s: loads[s - 1])))
    assert page.titles() == ["Load at step 2"]
    assert page.heat_map("Load at step 2")[0].tolist() == [["idle", "idle"]]
    assert page.root.find(".//img") is None


def drawn_kinds(page):
    """`[ranks, columns]`: the letter of the timeline's colour in each place, or a dot."""
    drawing = page.draw("Simulated step")
    rows = [tick["y"] for tick in drawing.ticks["y"]]
    cells = np.full((len(rows), drawing.spec["width"]), ".")
    for box in drawing.marks("boxes"):
        row = np.searchsorted(rows, box["y"])
        cells[row, round(box["x"]) : round(box["x"] + box["width"])] = box["fill"][0]
    return cells


def test_a_pipeline_is_drawn_as_simulated_with_each_action_in_its_place():
    page = Page(pipelined_run("a", 2, 2, 6), make_run("b"))
    ninths = (np.arange(9) + 0.5) * 1000 // 9
    drawn = drawn_kinds(page)[:, ninths.astype(int)]
    assert ["".join(row) for row in drawn] == ["FF..BB.BB", ".FBBFBB.."]
    section = page.root.find(".//section[@id='pipeline']")
    assert "Simulated" in section.find("p").text and len(section.findall("figure")) == 1
    drawing = page.draw("Simulated step")
    label = next(mark for mark in drawing.marks("names") if mark["text"] == "1B1")
    assert (label["x"], label["y"]) == pytest.approx((667, 0.75 * drawing.spec["height"]))
    last_row = ["".join(cell.itertext()) for cell in section.findall(".//tr")[-1]]
    assert last_row == ["1", "33.3%", "0.50×", "3-5"]


def test_a_huge_schedule_makes_a_small_page_that_keeps_its_idle_share():
    page = Page(pipelined_run("a", 40, 200, 40))
    assert page.size() < 150_000
    assert np.mean(drawn_kinds(page) == ".") == pytest.approx(39 / 239, abs=0.01)
    assert "one rank in 2 is shown" in "".join(page.root.itertext())


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b"\xff\xfe\xfd", b'{"name": "1f1b", "act'])
def test_a_damaged_plan_costs_only_its_own_timeline(damage):
    (make_run("a", steps(3, loss=float)) / "pipeline.json").write_bytes(damage)
    page = Page("a", pipelined_run("b", 2, 2, 2))
    assert "pipeline.json is not as a run wrote it" in page.root.find(".//p[@class='damaged']").text
    assert page.titles() == ["Loss", "Simulated step"]


def test_a_run_with_no_pipeline_says_nothing_of_one():
    assert "pipeline" not in "".join(Page(make_run("a")).root.itertext()).lower()


def test_users_text_stays_text_and_the_page_loads_nothing():
    text = "\"'><img src=x onerror=alert(1)>{{7*7}}&amp;<!--<script>a.b[0]"
    change = dict.fromkeys(("step", "key", "from", "to"), text)
    a = make_run(text, steps(2, **{text: float}), [change], **{text: f"</style>{text}"})
    page = Page(a, make_run("b", x="\x1b\udcff"))
    assert page.titles() == [text] and page.table("summary")[1][0] == text
    assert page.table("differences")[1:] == [
        [text, f"</style>{text}", "—"],
        ["x", "—", r"\x1b\udcff"],
    ]
    assert page.points(text, "line")[1] == pytest.approx([1, 2], abs=0.01)
    for element in page.root.iter():
        assert element.tag not in ("img", "link", "a")
        assert not {"src", "href", "style", "onerror"} & element.attrib.keys()

    def allowed(path):
        digests = (hashlib.sha256(each.text.encode()).digest() for each in page.root.findall(path))
        return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)

    policy = page.root.find(".//meta[@http-equiv='Content-Security-Policy']").get("content")
    style, scripts = allowed(".//style"), allowed("body/script")
    assert policy.startswith(f"default-src 'none'; style-src {style}; script-src {scripts};")
    kinds = [script.get("type") for script in page.root.iter("script")]
    assert kinds == ["application/json", "module", "module"]


def test_examples_have_their_thumbnails_inline_and_their_names_as_text():
    text, folder = '"/><img src=x onerror=alert(1)>', make_run("a")
    rows = [
        {"step": 0, "where": text, "sides": [[text, [[text, False], ["yes", True]]]]}
        | {"pictures": [{"name": text, "caption": text, "jpeg": jpeg}]}
        for jpeg in ("AAAA", text)
    ]
    (folder / "samples").mkdir()
    (folder / "samples/examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    root = Page(folder).root
    (details,) = root.findall(".//section[@id='examples']/details")
    assert [part.strip() for part in details.itertext() if part.strip()] == [text] * 5 + ["yes"]
    assert [mark.text for mark in details.iter("mark")] == ["yes"]
    (image,) = root.iter("img")
    assert image.attrib == {"src": "data:image/jpeg;base64,AAAA", "alt": text}
    assert "; img-src data:; " in root.find(".//meta[@http-equiv]").get("content")


def test_config_yaml_serves_when_there_is_no_record():
    run = make_run("a", steps(1, loss=float))
    (run / "run.json").unlink()
    (run / "config.yaml").write_text("future: {key: [1, 2]}")
    assert Page(run).table("settings")[1:] == [["future.key", "[1, 2]"]]
    (run / "config.yaml").write_text("a: &a [*a]")
    with pytest.raises(UserError, match=r"config\.yaml is not as a run wrote it"):
        Page(run)


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("absent", None, "absent is not a folder"),
        ("runs", None, "has no run.json or metrics.jsonl; .* such as runs/a"),
        ("runs/broken", None, "run.json is not as a run wrote it"),
        ("runs/a", "runs/a/run.json", "is not an HTML file"),
        ("runs/a", "runs", "is not an HTML file"),
        ("runs/a", "runs/a/run.json/x.html", "cannot write"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(folder, out, message):
    make_run("runs/a")
    (make_run("runs/broken") / "run.json").write_text("[]")
    with pytest.raises(UserError, match=message):
        write_report([folder], out)
    assert not list(Path().rglob("*.html"))


def test_the_page_goes_beside_one_run_and_here_for_several():
    make_run("a"), make_run("b")
    paths = [write_report(["a"]), write_report(["a", "b"]), write_report(["a"], "c/d.html")]
    assert list(map(str, paths)) == ["a/report.html", "report.html", "c/d.html"]
    assert set(Path().rglob("*html*")) == set(paths)


def test_the_command_prints_the_path_and_needs_no_jax():
    make_run("a", steps(3, loss=float))
    script = "import sys; sys.modules['jax'] = None; from jaxtrain.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "report", "a", "--out", "b.html"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "b.html\n", "")


def test_a_grpo_run_leads_with_its_rewards_and_shows_completions_as_text():
    shared = {"loss": lambda s: 0.0, "reward": lambda s: s / 10, "entropy": lambda s: 1.0}
    own = {"reward_failures": 0, "no_signal": 0.5, "rewards/<i>": 1, "sampling_seconds": 30}
    own |= {"reward_seconds": 10, "training_seconds": 20}
    rows = [row | own for row in steps(3, **shared)]
    rows += [{"step": 2, "eval_reward": 0.75}, {"step": 3, "eval_reward": 0.5}]
    folder, text = make_run("a", rows), "</pre><img src=x>"
    shown = {"text": text, "tokens": 7, "truncated": True, "reward": 0.5}
    shown |= {"rewards": {text: None}, "extras": {"why": text}}
    groups = [[{"prompt": text, "completions": [shown]}], [{"prompt": "", "completions": [3]}]]
    (folder / "samples").mkdir()
    lines = (json.dumps({"step": at, "groups": each}) for at, each in enumerate(groups, 1))
    (folder / "samples/rollouts.jsonl").write_text("\n".join(lines))
    page = Page(folder)
    assert page.titles()[:3] == ["Reward", "Reward: <i>", "Share of groups with no signal"]
    assert "○ eval_reward" in page.caption("Reward")
    wanted = {"Last reward": "0.3000", "Best eval reward": "0.7500 at 2"}
    assert page.summary().items() >= wanted.items() and "Last loss" not in page.summary()
    assert page.table("phases")[1][1:] == ["0:01:00 (50%)", "0:00:20 (17%)", "0:00:40 (33%)"]
    (details,) = page.root.findall(".//section[@id='rollouts']/details")
    parts = [part.strip() for part in details.itertext() if part.strip()]
    notes = [f"{text} unscored", "7 tokens, cut off", f"why: {text}"]
    assert parts == ["Step 1", text, "0.5", *notes, text] and page.root.find(".//img") is None

    other = Page(make_run("b", steps(3, **shared)))
    assert other.titles() == ["Loss", "reward", "entropy"] and "Last loss" in other.summary()
