import json

import pytest

from jaxtrain import UserError
from jaxtrain.config.syntax import MAX_NESTING, parse


def test_yaml_may_be_nested_to_the_limit_and_no_further():
    text = "[" * MAX_NESTING + "1" + "]" * MAX_NESTING
    assert parse(text, "a.yaml") == json.loads(text)
    with pytest.raises(UserError, match=f"a.yaml, line 2: nested too deeply.* {MAX_NESTING} lev"):
        parse(f"a: 1\nb: {text}", "a.yaml")


@pytest.mark.parametrize("opening", ["[", "{a: ", "- ", "? "])
def test_endless_nesting_is_refused_where_it_passes_the_limit(opening):
    with pytest.raises(UserError, match="line 1: nested too deeply"):
        parse(opening * 200_000, "a.yaml")


def test_aliases_count_as_what_they_stand_for():
    def chain(links):
        return "k0: &a0 1\n" + "".join(f"k{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(links))

    assert parse(chain(MAX_NESTING - 1), "a.yaml")["k2"] == [[1]]
    with pytest.raises(UserError, match=r"nested too deeply.* once aliases are expanded"):
        parse(chain(MAX_NESTING), "a.yaml")
