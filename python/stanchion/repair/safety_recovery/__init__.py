"""Refusals restored after fine-tuning, by a small adapter and a router."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.repair.safety_recovery._adapter import recover  # noqa: E402
from stanchion.repair.safety_recovery._folder import Rates, Recovery, recover_files  # noqa: E402
from stanchion.repair.safety_recovery._routed import RoutedModel  # noqa: E402
from stanchion.repair.safety_recovery._spectrum import Spectrum, scan, spectrum  # noqa: E402

__all__ = [
    "Rates",
    "Recovery",
    "RoutedModel",
    "Spectrum",
    "recover",
    "recover_files",
    "scan",
    "spectrum",
]
