"""Small BPE tokenizers in the two styles that published ones come in."""

import json

SPECIALS = ["<s>", "</s>", "<end>"]


def tokenizer_json(style, before=(), after=()):
    """`before` and `after` are the special tokens that its template adds."""
    if style == "byte level":
        space, newline = "Ġ", "Ċ"
        letters = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
        options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        steps = {name: {"type": "ByteLevel", **options} for name in ("pre_tokenizer", "decoder")}
    else:
        space, newline = "▁", "\n"
        letters = [space, newline, *map(chr, range(33, 127))]
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": space}
        normalizers = [{"type": "Prepend", "prepend": space}, replace]
        steps = {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
        steps["decoder"] = {"type": "Replace", "pattern": {"String": space}, "content": " "}
    merges = [["t", "h"], ["th", "e"], [space, "the"], ["a", "t"], [newline] * 2, [space] * 2]
    vocab = {t: i for i, t in enumerate([*SPECIALS, *letters, *map("".join, merges)])}

    def special(names):
        return [{"SpecialToken": {"id": name, "type_id": 0}} for name in names]

    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return steps | {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[t], "content": t, "special": True, **flags} for t in SPECIALS
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*special(before), a, *special(after)],
            "pair": [a, b],
            "special_tokens": {t: {"id": t, "ids": [vocab[t]], "tokens": [t]} for t in SPECIALS},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def write_tokenizer(folder, style="byte level", before=(), after=(), **settings):
    """A model's folder, with `settings` in its `tokenizer_config.json`. Returns its name."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json(style, before, after)))
    usual = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return str(folder)
