"""From delimited text, Parquet or a DataFrame to rows."""
