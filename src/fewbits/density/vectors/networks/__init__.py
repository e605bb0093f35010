"""The networks of FVSBN, NADE and MADE, on compiled kernels, and how they are trained."""
