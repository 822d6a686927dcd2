"""From files of text to batches on the devices."""
