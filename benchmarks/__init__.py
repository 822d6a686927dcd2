"""Every speed and memory figure in the docs comes from here. Run each with `python -m`."""
