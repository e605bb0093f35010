"""What the noise of an image is like, read from the image itself."""
