"""Optional dependencies."""

from importlib.util import find_spec

_MODULES = {
    "bench": ("cleanlab", "lightgbm", "shap", "skimage"),
    "cluster": ("grpc", "cryptography", "ray"),
    "models": ("torch", "transformers", "peft"),
    "plots": ("matplotlib",),
    "serve": ("aiohttp", "prometheus_client"),
    "stats": ("statsmodels",),
    "vision": ("PIL", "cv2", "pycocotools"),
}


def require_extra(extra: str) -> None:
    """Raise ModuleNotFoundError, with the install command, unless the extra is installed."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise ModuleNotFoundError(
                f"{module} is not installed; in Stanchion's folder, run: pip install '.[{extra}]'",
                name=module,
            )
