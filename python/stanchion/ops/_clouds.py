"""The checks of point clouds, which all backends share."""

from collections.abc import Callable

from stanchion._arrays import HOST, Array, Placement, as_doubles

MAX_POINTS = 16_384  # two such clouds need a cost matrix of 2 GiB

Namer = Callable[[int], str]  # what errors call a group


def checked_clouds(name: str, values: list[Array], work: Placement = HOST) -> list[Array]:
    clouds: list[Array] = []
    for index, value in enumerate(values):
        cloud_name = f"{name}[{index}]"
        cloud = work.floats(cloud_name, value)
        shape = tuple(cloud.shape)
        if 0 in shape:
            raise ValueError(f"{cloud_name} must not be empty, got shape {shape}")
        if len(shape) != 2:
            raise ValueError(f"{cloud_name} must have shape (points, width), got {shape}")
        if shape[0] > MAX_POINTS:
            raise ValueError(
                f"{cloud_name} must have at most {MAX_POINTS:,} points, got {shape[0]:,}"
            )
        if clouds and shape[1] != clouds[0].shape[1]:
            raise ValueError(
                f"{cloud_name} must have the width of {name}[0], {clouds[0].shape[1]}, "
                f"got {shape[1]}"
            )
        clouds.append(cloud)
    if len({cloud.itemsize for cloud in clouds}) > 1:
        return [as_doubles(cloud) for cloud in clouds]
    return clouds


def too_far_apart(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} lie further apart than {str(dtype).removeprefix('torch.')} can hold")
