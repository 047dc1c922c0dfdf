"""The rules of a call's life, as functions over records. Nothing here does I/O or reads a clock."""
