"""What `inspect` and `tokenize` say of a file. Nothing here imports torch."""
