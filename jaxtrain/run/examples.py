"""Keeps a few of a run's examples with thumbnails, so that its report needs none of the data."""

import json
import logging

from jaxtrain.core.files import explain_os_errors, write_atomically
from jaxtrain.data import summary
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.shown_examples import ShownExample
from jaxtrain.data.user_source import Dataset
from jaxtrain.run.run_dir import RunFolder

log = logging.getLogger(__name__)


def keep_examples(folder: RunFolder, corpus: Corpus | Dataset) -> None:
    """Writes them if the data has pictures. Those of an earlier start go."""
    path, examples = folder.examples, _pictured(corpus)
    with explain_os_errors(f"write {path}"):
        if folder.is_foreign(path):
            if examples:
                log.info("%s is no run's, so it stays, and the report will show no examples", path)
        elif examples:
            write_atomically(path, (json.dumps({"step": 0} | e.row()) + "\n" for e in examples))
        else:
            path.unlink(missing_ok=True)


def _pictured(corpus: Corpus | Dataset) -> list[ShownExample]:
    if isinstance(corpus, PromptCorpus):
        return corpus.pictured()
    return summary.pictured(corpus.sources, corpus.tokenizer) if isinstance(corpus, Corpus) else []
