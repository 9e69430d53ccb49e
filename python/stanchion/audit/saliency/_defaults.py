"""The models and settings that are used unless others are given."""

DESCRIBER = "HuggingFaceTB/SmolVLM-256M-Instruct"
DETECTOR = "facebook/detr-resnet-50"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = "What is in this image? Answer in a few words."
SAMPLES, TEMPERATURE, MAX_TOKENS = 5, 0.3, 32
CONFIDENCE = 0.9
LARGEST_AREA = 0.6  # of an object, as a share of the image
