"""The formats that images and signals come in, each read so that it can be written back as it was."""
