"""Models of images. They take floats `[rows, height, width, channels]`, from -1 to 1."""
