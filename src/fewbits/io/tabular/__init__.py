"""Rows and columns in CSV, Excel and Parquet files. One reader (grid) serves matrices and tables alike."""
