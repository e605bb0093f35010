"""What a fitted network says of rows: probabilities, fills, samples and outliers."""
