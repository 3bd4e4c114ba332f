"""Reads a config's layers, which are YAML files, a recipe and `key=value` overrides, and merges them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from kernelgym.config.scalars import SHAPES, as_meant, section_of
from kernelgym.errors import UserError, suggest
from kernelgym.files import CONFIGS, read_text

log = logging.getLogger(__name__)
STORED_HEADING = "# kernelgym run format"  # starts the config that a run stores


def merged_layers(schema: type[BaseModel], source: str | Path | None, overrides: Sequence[str]) -> Any:
    try:
        layers = [] if source is None else _layers(schema, _find(str(source), Path()), ())
        for layer in layers:
            _drop_empty_sections(schema, layer)
        each = [_override(schema, item) for item in overrides]
        given = OmegaConf.merge({}, *each)
        assert isinstance(given, DictConfig)
        if any(_clears_shapes(OmegaConf.to_container(layer)) for layer in each):  # a later override may set new ones
            layers.append(OmegaConf.from_dotlist([f"{'.'.join(SHAPES)}=null"]))
        layers.append(given)
        if recipes := getattr(schema, "recipes", None):
            _insert_recipe(schema, layers, recipes)
        merged: Any = OmegaConf.to_container(OmegaConf.merge({}, *layers), resolve=True)
        if _clears_shapes(merged):
            del merged["grader"]["shapes"]
        return merged
    except (OmegaConfBaseException, TypeError) as error:
        raise UserError(f"Bad config: {' '.join(str(error).split()).partition(' object_type')[0]}") from None


def _clears_shapes(values: Any) -> bool:
    """Layers add to `grader.shapes` axis by axis, and null drops all the axes of those below."""
    return isinstance(grader := values.get("grader"), dict) and grader.get("shapes", {}) is None


def _insert_recipe(schema: type[BaseModel], layers: list[DictConfig], folder: Path) -> None:
    """Only the last recipe that is named counts, and it goes just under the layer that names it."""
    named = [(at, str(name)) for at, layer in enumerate(layers) if (name := layer.pop("recipe", None))]
    if named:
        at, name = named[-1]
        known = {path.stem: path for path in folder.glob("*.yaml")}
        if name not in known:
            raise UserError(f"There is no recipe '{name}'. {suggest(name, known)}")
        layers[at:at] = _layers(schema, known[name], ())


def _drop_empty_sections(schema: type[BaseModel], layer: DictConfig) -> None:
    """A section whose keys are all commented out reads as null. It must not wipe out the layers below."""
    for name, field in schema.model_fields.items():
        if name in layer and (section := section_of(field.annotation)):
            if layer[name] is None:
                del layer[name]
            elif isinstance(layer[name], DictConfig):
                _drop_empty_sections(section, layer[name])


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), CONFIGS / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    shipped = sorted(path.relative_to(CONFIGS).with_suffix("").as_posix() for path in CONFIGS.rglob("*.yaml"))
    raise UserError(f"No config file at {folder / name}. The shipped configs are: {', '.join(shipped)}.")


def _layers(schema: type[BaseModel], path: Path, children: tuple[Path, ...]) -> list[DictConfig]:
    if path in children:
        raise UserError(f"The config {path} extends itself.")
    text = read_text(path, "config")
    try:
        if not isinstance(node := yaml.compose(text), yaml.MappingNode | None):
            raise UserError(f"The config {path} must hold keys and values.")
        OmegaConf.create(text)  # so that an error cites the file's own lines
        layer = OmegaConf.create(as_meant(node, schema, [], stored=text.startswith(STORED_HEADING)))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"The config {path} is not valid YAML: {reason}") from None
    assert isinstance(layer, DictConfig)
    for key in [key for key in layer if isinstance(key, str) and "." in key]:  # as on the command line
        OmegaConf.update(layer, key, layer.pop(key))
    parent = layer.pop("extends", None)
    if parent is None:
        return [layer]
    return [*_layers(schema, _find(str(parent), path.parent), (*children, path)), layer]


def _override(schema: type[BaseModel], item: str) -> DictConfig:
    key, equals, value = item.partition("=")
    if not (key and equals):
        raise UserError(f"Expected an override such as seed=1 or run.dir=FOLDER, but got '{item}'.")
    if not value.strip():  # as from a shell variable that is not set
        log.warning("The override '%s' has no value, so it means %s=null.", item, key)
    try:
        return OmegaConf.from_dotlist([f"{key}={as_meant(yaml.compose(value), schema, key.split('.'))}"])
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"Cannot read the value in the override '{item}'. Quote one that has spaces.") from None
