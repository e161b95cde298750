"""How large a prompt file may be."""

MAX_FILE_BYTES = 1 << 30  # unpacked; the usual ShareGPT dump is 0.7 GB
MAX_ROWS = 1_000_000
MAX_ROW_CHARS = 16_000_000  # a million tokens are about 5 million
MAX_NESTING = 64
