"""Attribution graphs (Ameisen et al. 2025): how a model gets from a prompt to its answer, feature by feature."""

MAX_FEATURES, MEASURED_NODES = 10_000, 60  # here, so that naming them loads no PyTorch
