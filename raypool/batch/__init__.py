"""`raypool batch` and `raypool embed`: files in, Parquet out, on Ray Data."""
