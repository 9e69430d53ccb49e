"""Defaults that the detector and its command share."""

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLES = 10
TEMPERATURE = 1.0
TOP_P = 1.0
MAX_TOKENS = 64
# No batch spans two runs of so many rows, so that a cluster can share them out and round alike.
ROWS_TOGETHER = 80
