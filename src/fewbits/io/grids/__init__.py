"""The one reader of rows and columns in CSV and Excel files, for matrices and tables alike."""
