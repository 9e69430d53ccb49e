"""What a task changes beside its weights: its configuration, its stopping and its template."""

import copy
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AddedToken, AutoConfig

from stanchion.common.files.stored import to_json
from stanchion.repair.merging._checkpoints import Checkpoint, config_of, shapes_of, tokenizer_of
from stanchion.repair.merging._vocabulary import Token, union

Settings = dict[str, Any]  # by paths such as "config.text_config.hidden_act"

_IGNORED = re.compile(
    r".*\.(_\w*|transformers_version|(torch_)?dtype|use_cache|architectures|auto_map|model_type"
    r"|\w*(dropout|pdrop|layerdrop)\w*|initializer_range|tie_word_embeddings|vocab_size\w*"
    r"|output_\w+|return_dict|cache_implementation)"
)
_MINOR = re.compile(r".*\.(pad|unk)_token(_id)?")  # where tasks differ, any of them will do
_OF_TOKENIZER = ("chat_template", "bos_token", "eos_token", "pad_token", "unk_token")


def own_settings(
    task: Mapping[str, Tensor], base: Mapping[str, Tensor], tokens: list[Token]
) -> Settings | None:
    """Those in which it differs from the base; None if one of the two is weights alone."""
    if not isinstance(task, Checkpoint) or not isinstance(base, Checkpoint) or not task._folder:
        return None
    ours, theirs = _settings(base), _settings(task, like=base)
    files = {path.partition(".")[0] for path in theirs} & {path.partition(".")[0] for path in ours}
    # A setting that the task's configuration lacks is one of another class, but not so its stops.
    theirs = {path: None for path in ours if path.startswith("generation.")} | theirs
    spelled = {token["id"]: token["content"] for token in tokens}
    return {
        path: _mapped(value, spelled) if path.endswith("token_id") else value
        for path, value in theirs.items()
        if path.partition(".")[0] in files and value != ours.get(path)
    }


def agreed(base: Checkpoint, tasks: Mapping[str, Settings], chosen: str | None) -> Settings:
    """The changes to make. A task that keeps a value of the base's has its say too."""
    ours, found = _settings(base), {}
    for path in sorted({path for own in tasks.values() for path in own}):
        views = {
            name: own.get(path, ours.get(path))
            for name, own in sorted(tasks.items())
            if path in own or (ours.get(path) is not None and not _MINOR.fullmatch(path))
        }
        (name, value), *others = views.items()
        rivals = [(other, own) for other, own in others if own != value]
        if rivals and chosen is not None:
            value = views.get(chosen, value)
        elif rivals and not _MINOR.fullmatch(path):
            raise ValueError(
                f"the tasks disagree on {path}: {name!r} has {reprlib.repr(value)}, and "
                f"{rivals[0][0]!r} has {reprlib.repr(rivals[0][1])}. Choose whose settings to "
                "keep with --settings-from NAME, or settings_from=NAME"
            )
        found[path] = value
    return found


def write_settings(
    folder: Path, base: Checkpoint, changes: Settings, tokens: list[list[Token]]
) -> None:
    """Over the base's own files, which are in the folder."""
    tokenizer = copy.deepcopy(tokenizer_of(base))
    own = {p.partition(".")[2]: v for p, v in changes.items() if p.startswith("tokenizer.")}
    if tokenizer is not None and (own or any(tokens)):
        for token in union(tokens):
            tokenizer.add_tokens(AddedToken(**{k: v for k, v in token.items() if k != "id"}))
        for name, value in own.items():
            setattr(tokenizer, name, value)
        # Saving leaves these older files, and loading would prefer them.
        stale = ["chat_template.json", "chat_template.jinja"] * ("chat_template" in own)
        for name in ("special_tokens_map.json", "added_tokens.json", *stale):
            (folder / name).unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
    numbers = tokenizer.get_vocab() if any(tokens) else {}
    files = {"config": _config(base), "generation": _generation(base)}
    before = copy.deepcopy(files)
    for path, value in changes.items():
        *places, name = path.split(".")
        if places[0] in files:
            place = files
            for part in places:
                place = place[part]
            place[name] = _mapped(value, numbers) if name.endswith("token_id") else value
    if own.get("eos_token") and tokenizer is not None:  # an adapter has no file for its stops
        stops = files["generation"].get("eos_token_id")
        stops = [stops] if isinstance(stops, int) else stops or []
        if tokenizer.eos_token_id not in stops:
            files["generation"]["eos_token_id"] = [*stops, tokenizer.eos_token_id]
    if files["generation"] != before["generation"]:
        # With this mark, transformers would derive them from the configuration again.
        files["generation"].pop("_from_model_config", None)
        values = {name: value for name, value in files["generation"].items() if value is not None}
        (folder / "generation_config.json").write_bytes(to_json(values, indent=2))
    if files["config"] != before["config"]:
        (folder / "config.json").write_bytes(to_json(files["config"], indent=2))


def sizes(base: Checkpoint, saved: Checkpoint, *, is_untied: bool) -> Settings:
    """The changes that describe the saved tensors."""
    found: Settings = dict.fromkeys(_paths(base, "tie_word_embeddings") if is_untied else (), False)
    for key, shape in shapes_of(base).items():
        if (new := shapes_of(saved)[key]) != shape:
            counts = _paths(base, r"vocab_size\w*").items()
            found |= {path: new[0] for path, count in counts if count == shape[0]}
    return found


def _paths(base: Checkpoint, pattern: str) -> dict[str, Any]:
    """Of the settings with such a name, in the configuration and in its text model's."""
    config = _config(base)
    places = {"config": config, "config.text_config": config.get("text_config") or {}}
    return {
        f"{place}.{name}": value
        for place, values in places.items()
        for name, value in values.items()
        if re.fullmatch(pattern, name)
    }


def _settings(checkpoint: Checkpoint, like: Checkpoint | None = None) -> Settings:
    config, known = _config(checkpoint), _config(like or checkpoint)
    if "text_config" in known and config and "text_config" not in config:  # tuned without images
        config = {"text_config": config}
    if config.get("architectures") != known.get("architectures"):  # so it has another head
        config = {k: v for k, v in config.items() if k not in ("id2label", "label2id")}
    found = dict(_flat("config", config, known))
    if config or checkpoint._json("generation_config.json"):
        found |= {f"generation.{k}": value for k, value in _generation(checkpoint).items()}
    if (tokenizer := tokenizer_of(checkpoint)) is not None:
        found |= {f"tokenizer.{name}": getattr(tokenizer, name) for name in _OF_TOKENIZER}
        tokens = tokenizer("a").input_ids
        found["tokenizer.add_bos_token"] = tokens[:-1][:1] == [tokenizer.bos_token_id]
        found["tokenizer.add_eos_token"] = tokens[1:][-1:] == [tokenizer.eos_token_id]
    return {
        path: value[0] if path.endswith("token_id") and _is_single(value) else value
        for path, value in found.items()
        if not _IGNORED.fullmatch(path)
    }


def _flat(path: str, config: dict[str, Any], known: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Only what the base's has too. Training tools leave notes of their own there."""
    for name in config.keys() & known.keys():
        if name.endswith("_config") and all(type(c[name]) is dict for c in (config, known)):
            yield from _flat(f"{path}.{name}", config[name], known[name])
        else:
            yield f"{path}.{name}", config[name]


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """With its defaults, and as this transformers spells it, so that two can be compared."""
    if not (saved := config_of(checkpoint)):
        return {}
    with suppress(ValueError, OSError):
        loaded = AutoConfig.from_pretrained(str(checkpoint._folder), trust_remote_code=False)
        saved = json.loads(loaded.to_json_string(use_diff=False))
    return {name: value for name, value in saved.items() if name != "_name_or_path"}


def _generation(checkpoint: Checkpoint) -> dict[str, Any]:
    config = config_of(checkpoint)
    config = (config.get("text_config") or {}) | config
    implied = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return checkpoint._json("generation_config.json") or implied


def _is_single(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1


def _mapped(value: Any, table: Mapping[Any, Any]) -> Any:
    """A new token goes by its text until the merge has numbered it."""
    return [table.get(v, v) for v in value] if isinstance(value, list) else table.get(value, value)
