"""The options of commands that can run on a Ray cluster."""

from typing import Annotated

from typer import Option

from stanchion import Cluster

Ray = Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster: HOST:PORT, or auto.")]
Workers = Annotated[int | None, Option(help="With --ray. [default: as many as fit]")]
Cpus = Annotated[int, Option(help="For each worker of --ray.")]
Gpus = Annotated[float, Option(help="For each worker of --ray.")]


def cluster_at(ray: str | None, workers: int | None, cpus: int, gpus: float = 0) -> Cluster | None:
    if ray is not None:
        return Cluster(ray, workers=workers, cpus=cpus, gpus=gpus)
    for flag, is_given in {"workers": workers is not None, "cpus": cpus != 1, "gpus": gpus}.items():
        if is_given:
            raise ValueError(f"--{flag} needs --ray")
    return None
