"""From text to a model's activations, on disk or as a stream."""
