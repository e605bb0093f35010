"""The endings that mark a file of rows as other than text."""

NUMPY = ".npy", ".npz"
PARQUET = ".parquet", ".pq"
EXCEL = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
