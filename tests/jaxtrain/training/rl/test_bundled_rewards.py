import sys

import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.training.rl.bundled_rewards import ExactMatch, Format
from jaxtrain.training.rl.math_reward import MathReward

GSM8K = "She has 1,200 + 34 = <<1200+34=1234>>1,234 eggs.\n#### 1,234"
MORE = " Well, that is all, and there is no more to say of it, or of 7," * 7


def score(kind, reply, reference, **args):
    return kind(**args, data_columns=["answer"])([reply], answer=[reference])[0]


@pytest.mark.parametrize("kind", [ExactMatch, MathReward])
def test_an_answer_is_found_before_400_more_characters_and_a_comma_is_none(kind):
    assert len(MORE) > 400
    for answer in (
        "#### 1234",
        "#### 1,234.",
        "#### 1234\n",
        r"\boxed{1234}",
        "<answer>1234</answer>",
    ):
        assert score(kind, f"First 5, then 6. {answer}{MORE}", GSM8K) == 1, answer
    for wrong in ("#### ,", "#### 1", "#### 234", "#### 1234 + 1", "#### 1234x", "", ",", MORE):
        assert score(kind, wrong, GSM8K) == 0, wrong
    assert score(kind, r"\boxed{1} no, \boxed{1234}", 1234.0) == 1
    assert score(kind, r"<think>\boxed{1234}</think>5", 1234) == 0
    assert score(kind, r"<think>\boxed{1234}", 1234) == 0
    assert score(kind, "0", 0) == score(kind, "3", ["2", "3"]) == 1


@pytest.mark.parametrize("kind", [ExactMatch, MathReward])
def test_a_list_of_boxes_is_one_answer_and_maths_other_boxes_are_read(kind):
    roots = r"The roots are $\boxed{1}$ and $\boxed{2}$."
    cases = [
        (r"\boxed{2}", roots, 0),
        (r"\boxed{1, 2}", roots, 1),
        (r"\boxed{17} or \boxed{18}", "18", 0),
        (r"\boxed{17}. So \(\boxed{18}\), \(\boxed{18}\), in a \boxed{}.", "18", 1),
        (r"\boxed{5}", r"So $\boxed 5$ of the $7$.", 1),
        (r"\boxed{5}", r"So $\fbox{5}$ of the $7$.", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{100}", 100.0, 1),
    ]
    assert [(*case[:2], score(kind, *case[:2])) for case in cases] == cases
    with pytest.raises(UserError, match="expected text, a number or a list"):
        score(kind, "7", {"value": 5, "votes": 7})


def test_reasoning_that_the_template_began_has_to_end():
    empty = [{"role": "assistant", "reasoning_content": "", "content": "4"}]
    replies, begun = ["a</think>4", empty, "4", "4<think>"], [True] * 4
    scores = ExactMatch(data_columns=["answer"])(replies, answer=[4] * 4, begins_thinking=begun)
    assert scores == [1, 1, 0, 0]
    assert Format()(["<think>a</think>4"], begins_thinking=[True]) == [0]


def test_exact_match_is_exact_but_for_space():
    chat = [{"role": "assistant", "content": "no"}, {"role": "assistant", "content": " Paris\n"}]
    assert score(ExactMatch, [*chat, {"role": "tool", "content": "done"}], chat) == 1
    for reply in ("paris", "Paris.", "It is Paris"):
        assert score(ExactMatch, reply, "Paris") == 0
    assert score(ExactMatch, "paris", "Paris", ignore_case=True) == 1
    assert score(ExactMatch, "123", "0123") == 0


def test_the_reference_is_in_the_first_column_that_the_record_has_and_its_lack_is_counted():
    columns = {"solution": ["2", "2", None], "answer": ["1", None, ""], "own": ["2"] * 3}
    logged = []
    reward = ExactMatch(data_columns=[*columns])
    scores = reward(["2"] * 3, **columns, log_metric=lambda *pair: logged.append(pair))
    assert scores == [0, 1, None] and logged.count(("no_reference", True)) == 1
    assert ExactMatch("own", data_columns=[*columns])(["2"] * 3, **columns) == [1, 1, 1]
    with pytest.raises(UserError, match=r"answer, solution.*\['label'\].*column: NAME"):
        ExactMatch(data_columns=["label"])


def test_the_format_is_one_block_of_reasoning_and_then_an_answer():
    right = [
        "<think>a\nb</think>\n4",
        [{"role": "assistant", "reasoning_content": "a", "content": "4"}],
    ]
    wrong = [
        "4",
        "<think>a",
        "<think>a</think> ",
        "<think>a</think><think>b</think>4",
        "a</think>4",
    ]
    assert Format()(right + wrong) == [1] * 2 + [0] * 5
    assert Format()(["a</think>4", "a"], begins_thinking=[True, True]) == [1, 0]
    assert Format(r"\d+")([" 12\n", "12 or so"]) == [1, 0]
    with pytest.raises(UserError, match="no regular expression"):
        Format("(")


def test_math_compares_values():
    cases = [
        (r"So $x = \boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"The answer is $\sqrt{12}$.", r"2\sqrt{3}", 1),
        ("The answer is 2.", r"2\sqrt{3}", 0),
        (f"The answer is 42.{MORE}", "42", 1),
        ("#### 1. Add up\n#### Final Answer\nShe pays $18.", "#### 18", 1),
        (r"<answer>1 + x</answer>", r"Expanding gives $\boxed{x+1}$.", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{Evelyn}", r"\boxed{Evelyn}", 1),
        (r"\boxed{\frac{", "1", 0),
        ("1", "There is no telling", None),
    ]
    assert [(*case[:2], score(MathReward, *case[:2])) for case in cases] == cases


def test_math_gives_nothing_for_a_repeat_of_the_question():
    unfinished = {
        "27 - 7 is a classic problem.": 20,
        r"\boxed{17 + 6}": 23,
        "So $x = 17+6$.": 23,
        r"\boxed{3 \times 4}": 12,
        r"\boxed{84/4}": 21,
        "Take 84/4 and see.": 21,
        r"\boxed{2^{10}}": 1024,
        r"\boxed{\frac{1}{4} + \frac{1}{4}}": r"\frac{1}{2}",
    }
    finished = {
        "27 - 7 = 20.": 20,
        "So $17+6=23$.": 23,
        r"\boxed{-3}": -3,
        r"\boxed{-\frac{3}{4}}": -0.75,
        r"\boxed{1.5 \times 10^{3}}": 1500,
        r"\boxed{90^\circ}": 90,
        r"\boxed{5 \text{ cm}^2}": 5,
        r"\boxed{2^{10}}": "2^{10}",
        r"\boxed{1 + \sqrt{2}}": r"\sqrt{2} + 1",
    }
    assert [case for case in unfinished.items() if score(MathReward, *case) != 0] == []
    assert [case for case in finished.items() if score(MathReward, *case) != 1] == []


def test_math_fails_on_what_it_cannot_check_in_time_and_runs_no_code(tmp_path, monkeypatch):
    with pytest.raises(TimeoutError, match="in 1 s"):
        score(MathReward, r"\boxed{9^{9^{9^{9}}} + 1}", "1 + 1", seconds=1)
    monkeypatch.chdir(tmp_path)
    code = "open('ran','w').close()"
    for form in ("{}", r"\boxed{{{}}}", r"$\text{{{}}}$", "The answer is 1+{}", r"\max(1,{})"):
        assert score(MathReward, form.format(code), "7") == 0
    assert not (tmp_path / "ran").exists()
    sys.modules["sympy"].sympify(code)  # The control: this is what SymPy does with text.
    assert (tmp_path / "ran").exists()


def test_math_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"install jaxtrain\[math\]"):
        MathReward(data_columns=["answer"])
