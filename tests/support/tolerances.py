"""How far results may be from the float64 model. kvx's own code has no say in these values."""

# Attention's error on unit normal data, both absolute and relative, by the keys' format.
# The model reads the same stored values as the kernels, so quantization is no part of it.
_FLOAT32_SUMS = 2e-5  # The kernels add and exponentiate in float32, which rounds by 6e-8 a step.
_ROUNDED_QUERIES = 2e-4  # The CPU multiplies integer keys by queries that it rounds to 16 bits.
_ATTENTION = {
    "float32": _FLOAT32_SUMS,
    "float16": _FLOAT32_SUMS,
    "bfloat16": _FLOAT32_SUMS,
    "fp8": _FLOAT32_SUMS,
    "int8": _ROUNDED_QUERIES,
    "q8_0": _ROUNDED_QUERIES,
    "q4_0": _ROUNDED_QUERIES,
    "int4": _ROUNDED_QUERIES,
    "kv4": _ROUNDED_QUERIES,
}

# The norm of what storing unit normal data changes, relative to the data's norm. Rounding to
# equal steps gives step / sqrt(12), and rounding to p significant bits gives about 0.43 / 2**p.
STORED_ERRORS = {
    "float32": 1e-6,  # Only the rotation and its inverse round.
    "float16": 3e-4,  # It has 11 significant bits.
    "bfloat16": 2e-3,  # It has 8 significant bits.
    "fp8": 3e-2,  # It has 4 significant bits.
    "int8": 8e-3,  # 127 steps reach a row's largest magnitude, which is about 2.7.
    "q8_0": 6e-3,  # 127 steps reach the largest magnitude of 32 values, which is about 2.3.
    "q4_0": 0.1,  # 8 steps reach the same, and the other sign is cut off at 7.
    "int4": 0.09,  # 15 steps span the range of 32 values, which is about 4.1.
    "kv4": 0.11,  # The best 16 equal steps for normal data leave 0.107, and a fit to each row less.
}

# How many times the error of precision="exact" that of "fast" may be, against attention over the
# values before they were stored.
FAST_ERROR_RATIOS = {
    "float16": 2,
    "bfloat16": 2,
    "fp8": 1.5,
    "int8": 1.5,
    "q8_0": 1.5,
    "q4_0": 1.05,
    "int4": 1.05,
    "kv4": 1.05,
}


def tolerance(key_format):
    """Returns the error that attention over keys of this format may have."""
    return _ATTENTION[key_format]
