"""The endings that mark a file as other than plain text."""

NUMPY = ".npy", ".npz"
PARQUET = ".parquet", ".pq"
EXCEL = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"
