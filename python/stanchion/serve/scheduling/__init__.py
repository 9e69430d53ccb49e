"""LLM requests in the order of their Gittins index: on real engines, and in a simulator."""

from stanchion.serve.scheduling._comparison import Comparison, compare
from stanchion.serve.scheduling._hardware import Hardware
from stanchion.serve.scheduling._predictor import LengthPredictor
from stanchion.serve.scheduling._replay import Replay, replay
from stanchion.serve.scheduling._scheduler import Scheduler
from stanchion.serve.scheduling._serving import run_gateway
from stanchion.serve.scheduling._simulation import Simulation, capacity, simulate
from stanchion.serve.scheduling._trace import Trace

__all__ = [
    "Comparison",
    "Hardware",
    "LengthPredictor",
    "Replay",
    "Scheduler",
    "Simulation",
    "Trace",
    "capacity",
    "compare",
    "replay",
    "run_gateway",
    "simulate",
]
