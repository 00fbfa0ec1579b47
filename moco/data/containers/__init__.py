"""Images that are kept many to a file, or named by a table: tar shards, Parquet, arrays and tables of paths."""
