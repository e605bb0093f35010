"""Attribution graphs (Ameisen et al. 2025): how a model gets from a prompt to its answer, feature by feature."""
