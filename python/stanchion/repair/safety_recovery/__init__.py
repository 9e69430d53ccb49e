"""Refusals restored after fine-tuning, by a small adapter that only routed queries use."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.repair.safety_recovery._adapter import recover  # noqa: E402
from stanchion.repair.safety_recovery._routed import RoutedModel  # noqa: E402
from stanchion.repair.safety_recovery._spectrum import Spectrum, scan, spectrum  # noqa: E402

__all__ = ["RoutedModel", "Spectrum", "recover", "scan", "spectrum"]
