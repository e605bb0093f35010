"""Language models: harvest activations, learn features, and measure them."""
