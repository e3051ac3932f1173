"""The largest mean KL from the saved model that each quantised type may have by default.

docs/targets.md has the measurements that they come from, and the margin above those.
"""

GGUF_MAX_KL = {
    "BF16": 0.03,
    "Q8_0": 0.05,
    "Q6_K": 0.2,
    "Q5_K_M": 0.3,
    "Q5_K_S": 0.3,
    "Q4_K_M": 0.6,
    "Q4_K_S": 0.6,
    "Q3_K_L": 1.0,
    "Q3_K_M": 1.0,
    "Q3_K_S": 1.5,
    "Q2_K": 3.0,
}
COMPRESSED_MAX_KL = {"fp8": 0.15, "int8": 1.0}
MLX_MAX_KL = {8: 0.1, 6: 0.7, 4: 1.5}
