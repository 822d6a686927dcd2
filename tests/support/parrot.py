"""An environment for a model with random weights, which notes each turn that it is given."""

import os
from pathlib import Path


class Parrot:
    def __init__(self, notes):
        self.notes, self.turns = notes, 0

    def reset(self, seed):
        return f" {seed % 10}"

    def step(self, message):
        self.turns += 1
        with Path(self.notes).open("a") as notes:
            notes.write(f"{os.getpid()} {message['content']!r}\n")
        return message["content"][:2], len(message["content"]) % 3, self.turns == 3
