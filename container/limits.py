"""What a header may claim. Each limit is far above any real model and checked before allocating."""

KEYS = 65_536
TENSORS = 131_072
NAME_BYTES = 1_024
STRING_BYTES = 64 << 20
ARRAY_LENGTH = 64 << 20
LIST_LENGTH = 2_097_152  # Strings in all the arrays of one header together.
NESTED_ARRAYS = 65_536
NESTING = 4
DIMENSIONS = 8
HEADER_BYTES = 256 << 20
ALIGNMENT = 1 << 24
PARTS = 1_024
BLOCKS = 16_384
ELEMENTS = 1 << 40
