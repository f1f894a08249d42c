"""The values of the loaders' `matmul` and of `--matmul`. The command's help reads them too."""

EXACT, INT8 = MATMULS = ("exact", "int8")


def as_setting(matmul: str) -> dict[str, str]:
    """Return what a stored encoding records of the choice. One that records nothing is exact."""
    return {} if matmul == EXACT else {"matmul": matmul}
