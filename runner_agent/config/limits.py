"""Limits on what people write. Past them, input is refused before it can cost time or memory."""

MAX_FILE_BYTES = 1 << 20
MAX_LOCK_BYTES = 16 << 20
MAX_SNAPSHOT_BYTES = 16 << 20
MAX_WAIVERS = 1_000
MAX_IMAGES = 256
MAX_DEPTH = 32
MAX_VALUES = 50_000  # with aliases expanded
MAX_MATRIX_ROWS = 256
MAX_MATRIX_AXES = 32
MAX_MATRIX_COMBINATIONS = 65_536  # before `exclude`
MAX_MATRIX_LIST = 1_024  # values of an axis, or entries of `include` or `exclude`
MAX_JOB_IDS = 512
MAX_JOBS = 4_096  # rows of all matrices together
MAX_EXPANDED_BYTES = 32 << 20  # all text, with aliases and matrices expanded
MAX_WHEEL_BYTES = 64 << 30  # packed or unpacked
MAX_WHEEL_DIRECTORY_BYTES = 32 << 20  # the zip's list of entries: about 300,000
MAX_WHEEL_TEXT_BYTES = 64 << 20  # a file that is read whole, such as METADATA
