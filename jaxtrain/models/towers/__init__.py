"""The vision towers and projectors through which a decoder takes pictures."""
