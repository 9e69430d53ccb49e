"""`stanchion saliency`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stanchion.audit.saliency import Explainer, Scene, read_edited, read_image, read_masks
from stanchion.cli._outputs import claim_output
from stanchion.cli._servers import (
    ApiKeyVariable,
    Cache,
    Concurrency,
    ExtraBody,
    Retries,
    Server,
    cache_beside,
    model_at,
)
from stanchion.cli._terminal import (
    Device,
    DeviceMap,
    JsonFlag,
    Overwrite,
    console,
    default_of,
    interval,
    new_table,
    print_json,
    printable,
)
from stanchion.common.extras import require_extra
from stanchion.common.figures import save_figure
from stanchion.common.files.outputs import FIGURES


def saliency(
    image: Annotated[Path, Argument(help="A photograph.")],
    masks: Annotated[
        list[Path] | None,
        Option(help="A PNG, a folder of them, or COCO JSON. Repeatable. [default: detected]"),
    ] = None,
    edited: Annotated[
        list[Path] | None,
        Option(help="The image without an object, named as its mask; or a folder. Repeatable."),
    ] = None,
    figure: Annotated[
        Path | None, Option(help="For the overlay. [default: IMAGE's name + .saliency.png, here]")
    ] = None,
    model: Annotated[str, Option(help="The model that describes.")] = default_of(
        Explainer, "describer"
    ),
    detector: Annotated[str, Option(help="The model that finds objects.")] = default_of(
        Explainer, "detector"
    ),
    confidence: Annotated[float, Option(help="The detector's least.")] = default_of(
        Explainer, "confidence"
    ),
    embedder: Annotated[str, Option(help="The sentence model.")] = default_of(
        Explainer, "embedder"
    ),
    prompt: str = default_of(Explainer, "prompt"),
    samples: Annotated[int, Option(help="Descriptions of each image.")] = default_of(
        Explainer, "samples"
    ),
    temperature: float = default_of(Explainer, "temperature"),
    max_tokens: Annotated[int, Option(help="The longest description.")] = default_of(
        Explainer, "max_tokens"
    ),
    server: Server = None,
    api_key_variable: ApiKeyVariable = "OPENAI_API_KEY",
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    extra_body: ExtraBody = "{}",
    cache: Cache = None,
    seed: int = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Find which objects a vision-language model relies on to describe an image."""
    require_extra("plots")
    figure = figure or Path(f"{image.stem}.saliency.png")
    inputs = filter(Path.is_file, [*(masks or []), *(edited or [])])
    claim_output(figure, image, *inputs, overwrite=overwrite, suffixes=FIGURES)
    pixels, given = read_image(image), read_masks(masks, image) if masks else None
    ready = read_edited(edited or [])
    scene = Explainer(
        model_at(model, server, api_key_variable, concurrency, retries, extra_body),
        detector=detector,
        embedder=embedder,
        prompt=prompt,
        samples=samples,
        temperature=temperature,
        max_tokens=max_tokens,
        confidence=confidence,
        cache=cache or cache_beside(figure),
        seed=seed,
        device=device,
        device_map=device_map,
    ).explain(pixels, given, edited=ready, progress=True)
    save_figure(scene.plot(), figure)
    if as_json:
        print_json(asdict(scene, dict_factory=_without_pictures))
    else:
        _print(scene, figure)


def _without_pictures(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name not in ("image", "mask")}


def _print(scene: Scene, figure: Path) -> None:
    numbers = "Area", "Shift", "Above the floor", "Control"
    table = new_table("Object", *numbers, "Verdict", "Without it", numeric=numbers)
    said = printable(scene.descriptions[0], 200)
    notes = [f"\nThe noise floor is {scene.noise_floor:.2f}. The model said: {said}"]
    for each in scene.objects:
        score, area = each.score, each.geometry and each.geometry.area
        table.add_row(
            printable(each.name, 20),
            f"{area:.1%}" if area else "–",
            f"{score.shift:.2f}",
            interval(score.above_floor, "+.2f"),
            "–" if score.control is None else f"{score.control:.2f}",
            score.verdict,
            printable(each.descriptions[0], 80),
        )
        if area and each.control_area and each.control_area < area:
            notes.append(
                f"The control of {printable(each.name)} covers only {each.control_area:.1%}."
            )
    notes += [f"Unscored: {scene.unscored} replies without a description."] * bool(scene.unscored)
    notes += [f"Skipped: {printable(name)}, which {why}." for name, why in scene.skipped.items()]
    console().print(table)
    console().print("\n".join([*notes, f"The overlay is in {printable(figure)}."]), soft_wrap=True)
