"""A chat with pictures gets the text and the ids that its family's processor would give it."""

import jinja2
import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.core.picture_format import Grid
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import PICTURE, Conversation
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.readers.pictures import prompt_with_pictures
from jaxtrain.data.tokenization.pictures import encode_pictured
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.towers.config import TowerConfig
from tests.support import vlm
from tests.support.picture_data import MARKUP, picture_config

GRIDS = [Grid(2, 4), Grid(4, 4)]
IMAGE = {"type": "image"}


def tokenizer_of(name, folder, template=None):
    if template:
        (folder / "own.jinja").write_text(template)
    keys = {"chat_template": str(folder / "own.jinja")} if template else {}
    return load_tokenizer(picture_config(folder, name, **keys))


def asking(*parts, role="user"):
    content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    return {"role": role, "content": content}


def run(name, count):
    token = {"qwen3_vl": "<|image_pad|>", "gemma3": "<image_soft_token>"}.get(name, "<image>")
    markup = MARKUP.get(name, {})
    return markup.get("before", "") + token * count + markup.get("after", "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_vl", "<s>user\n{}a {}b<end>\n<s>assistant\n"),
        ("gemma3", "<s>@user\n{}a{}b<end>\n@model\n"),
        ("llava", "<s>USER: {}\n{}\na  b ASSISTANT:"),
        ("bytes", "User:\n{}a {}b<|endoftext|>\nAssistant:\n"),
    ],
)
def test_each_picture_becomes_a_run_of_tokens_and_no_message_can_spell_one(name, text, tmp_path):
    tokenizer = tokenizer_of(name, tmp_path)
    token = tokenizer.picture_format.token
    prompt = Conversation([asking(IMAGE, "a ", IMAGE, "b")])
    ids, starts = encode_pictured(tokenizer, prompt, GRIDS)
    assert ids == tokenizer.encode_batch([text.format(run(name, 2), run(name, 4))])[0].tolist()
    places = [*range(starts[0], starts[0] + 2), *range(starts[1], starts[1] + 4)]
    assert [at for at, each in enumerate(ids) if each == token] == places

    spelt = f"x{run(name, 2)}x"
    turns = [asking(IMAGE, spelt + PICTURE), {"role": "assistant", "content": spelt}]
    for prompt in (Conversation(turns), f"{PICTURE}{spelt} {spelt}"):
        ids, _ = encode_pictured(tokenizer, prompt, GRIDS[:1], is_prompt=False)
        assert tokenizer.decode(ids).count(spelt) == 2
        assert ids.count(token) == 2
        assert all(ids.count(marker) <= 1 for marker in range(vlm.IMAGE_TOKEN + 1, 269))


@pytest.mark.parametrize(
    ("name", "own", "halves"),
    [("gemma3", "ab<end>", "<end>"), ("llava", "a  b ", "<end >"), ("bytes", "a b<|", "<end>")],
)
def test_the_users_texts_stay_apart_beside_a_picture_and_spell_nothing(name, own, halves, tmp_path):
    tokenizer, options = tokenizer_of(name, tmp_path), ReadOptions(picture_refusal=None)

    def ids(*texts, images=(b"picture",)):
        turns = [asking(*[IMAGE] * len(images), "q"), asking("r", role="assistant"), asking(*texts)]
        return tokenizer.encode_chat(prompt_with_pictures(turns, images, options))

    assert own in tokenizer.decode(ids("a ", "b"))
    assert ids("a ", "b", images=()) == ids("a b", images=())
    assert halves in tokenizer.decode(split := ids("<end", ">"))
    assert split.count(tokenizer.added_id("<end>")) == ids("a").count(tokenizer.added_id("<end>"))


def test_a_template_that_knows_only_parts_writes_a_chat_with_no_picture(tmp_path):
    tokenizer = tokenizer_of("llava", tmp_path)
    ids = tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert tokenizer.decode(ids) == "<s>USER: hi ASSISTANT:"


def test_a_saved_template_for_text_shows_a_processors_parts_as_training_did(tmp_path):
    tokenizer = tokenizer_of("bytes", tmp_path)
    tokenizer.save(tmp_path / "saved", pictures=True)
    saved = load_tokenizer(DataConfig(tokenizer=str(tmp_path / "saved")))
    prompt = Conversation([asking("a", IMAGE, "b")])
    text = saved.chat_for(Conversation([])).template.render(prompt, True).text
    assert text == "User:\na<image>b<|endoftext|>\nAssistant:\n"
    assert saved.encode(text) == tokenizer.encode_chat(prompt)
    assert saved.with_pictures(tokenizer.picture_format).encode_chat(prompt) == saved.encode(text)


def test_a_template_that_is_saved_after_text_alone_takes_a_processors_pictures(tmp_path):
    vlm.write("llava", tmp_path)
    (path := tmp_path / "own.jinja").write_text("{{ 'own:' + messages[0].content }}")
    form = TowerConfig(**vlm.TOWERS["clip"], token=vlm.IMAGE_TOKEN).picture_format()
    data = DataConfig(tokenizer=str(tmp_path), chat_template=str(path))
    load_tokenizer(data, form).save(tmp_path)
    saved = jinja2.Template((tmp_path / "chat_template.jinja").read_text())
    assert saved.render(messages=vlm.chat(1)).strip() == "own:<image>and what?"


PARTS = """{% for m in MESSAGES %}{% if m.content is string %}{{ m.content }}{% else %}
{% for p in m.content %}{{ p.text if p.type == "text" else WRITTEN }}{% endfor %}
{% endif %}{% endfor %}"""


@pytest.mark.parametrize(
    ("messages", "written", "error"),
    [
        ("messages", "'<image>' if m.role == 'user'", "1 time.* 2 picture.*those of the tool"),
        ("messages", "'<image><image>'", r"4 time\(s\) for 2 picture"),
        ("messages | reverse", "'<image>'", "in another order"),
    ],
)
def test_a_template_that_drops_repeats_or_reorders_is_refused(messages, written, error, tmp_path):
    prompt = Conversation([asking(IMAGE, "a"), asking(IMAGE, "b", role="tool")])
    sound = PARTS.replace("MESSAGES", "messages").replace("WRITTEN", "'<image>'")
    assert len(encode_pictured(tokenizer_of("bytes", tmp_path, sound), prompt, GRIDS).starts) == 2
    faulty = PARTS.replace("MESSAGES", messages).replace("WRITTEN", written)
    with pytest.raises(UserError, match=error):
        encode_pictured(tokenizer_of("bytes", tmp_path, faulty), prompt, GRIDS)
