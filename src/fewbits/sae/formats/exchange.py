"""Loading and exporting, whatever the tool. What cannot be carried over exactly is refused, and no site is guessed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Protocol, get_args, runtime_checkable

from safetensors import SafetensorError

from fewbits.io.folders import is_hidden
from fewbits.io.output_folders import claim_folder
from fewbits.io.outputs import Inputs, Location
from fewbits.runtime.errors import InputError, check_choice, first_line
from fewbits.runtime.memory import require_memory
from fewbits.sae.autoencoder import SparseAutoencoder
from fewbits.sae.formats import circuit_tracer, dictionary_learning, gemma_scope, saelens, sparsify
from fewbits.sae.formats.weights import Files, Weights
from fewbits.sae.transcoder import Transcoder

Tool = Literal["saelens", "sparsify", "circuit-tracer"]
Learned = SparseAutoencoder | Transcoder
READERS: dict[str, Callable[[Path], Weights]] = {
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    gemma_scope.FIRST: gemma_scope.read_first,
    gemma_scope.SECOND: gemma_scope.read_second,
    dictionary_learning.WEIGHTS: dictionary_learning.read,
    circuit_tracer.WEIGHTS: circuit_tracer.read,
}
RENAMED = {"*.npz": gemma_scope.read_first, "*.pt": dictionary_learning.read}  # only when the file itself is given
DEPTH = 3  # of folders above a file, as in Gemma Scope's layer_0/width_16k/average_l0_76


@runtime_checkable
class HasDictionary(Protocol):
    @property
    def dictionary(self) -> object: ...


@runtime_checkable
class HasRuns(Protocol):
    @property
    def runs(self) -> Sequence[HasDictionary]: ...


def _reader(file: Path) -> Callable[[Path], Weights] | None:
    name = Path(file.name.lower())
    return next((read for pattern, read in (READERS | RENAMED).items() if name.match(pattern)), None)


def _weight_files(path: Path) -> list[Path]:
    """The file itself, or those that lie nearest to the top of a folder."""
    if not path.is_dir():
        return [path] if _reader(path) else []
    for depth in range(DEPTH + 1):
        matches = (file for pattern in READERS for file in path.glob("*/" * depth + pattern))
        if files := sorted(file for file in matches if not is_hidden(file.relative_to(path))):
            return files
    return []


def is_foreign(path: Path) -> bool:
    """Whether a file or folder has the layout of another tool."""
    configs = saelens.CONFIG, circuit_tracer.CONFIG
    return bool(_weight_files(path)) or any((path / config).is_file() for config in configs)


def _read(file: Path, site: str | None) -> Learned:
    if not file.is_file():
        raise InputError(f"{file}: no such file.")
    read = _reader(file)
    assert read is not None
    try:
        # Not resolved, since the Hub's cache links each file to a name that tells nothing.
        weights = read(file.absolute() if ".." not in file.parts else file.parent.resolve() / file.name)
        if site and not weights.origin.keys() & {"site", "hook"}:
            weights.transcodes |= site == "transcoder" and weights.origin["from"] == "gemma scope"
            weights.origin["site"] = site
        return weights.dictionary()
    except KeyError as error:
        raise InputError(f"{file} cannot be read as a dictionary: it lacks {error}.") from error
    except (SafetensorError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{file} cannot be read as a dictionary: {first_line(error)}.") from error


def read_foreign(path: Path, site: str | None = None) -> Learned | list[Learned]:
    """Another tool's dictionary, or a folder's, one for each layer, in order. `site` fills in where files name none."""
    files = _weight_files(path)
    if not files:
        raise InputError(f"{path} holds no weights: none of {', '.join(READERS)}. Download them into it.")
    if len(files) == 1 and path in (files[0], files[0].parent):
        return _read(files[0], site)
    by_layer: dict[int, tuple[Path, Learned]] = {}
    size = 0
    for file in files:
        dictionary = _read(file, site)
        layer = dictionary.trained_on_.get("layer")
        if layer is None:
            raise InputError(f"{file} does not say which layer it is for. Load the dictionaries of {path} one by one.")
        if layer in by_layer:
            raise InputError(
                f"{path} has several dictionaries for layer {layer}, such as {by_layer[layer][0]} and {file}. "
                "Give one of them, or a folder with one for each layer."
            )
        by_layer[layer] = file, dictionary
        size += dictionary.encoder_.nbytes + dictionary.components_.nbytes
        require_memory(size * len(files) // len(by_layer), f"the {len(files)} dictionaries in {path}")
    return [by_layer[layer][1] for layer in sorted(by_layer)]


def _exportable(source: object, to: Tool) -> Weights:
    fitted = source.dictionary if isinstance(source, HasDictionary) else source
    if not isinstance(fitted, Learned) or not fitted.__sklearn_is_fitted__():
        raise InputError(f"only a fitted autoencoder or transcoder can be exported, not a {type(fitted).__name__}.")
    if fitted.get_params().get("coder", "encoder") != "encoder":
        raise InputError(f"{to} has no coder omp. To export the encoder, call set_params(coder='encoder').")
    return Weights.of(fitted)


def _in_order_of_layer(layers: list[Weights]) -> list[Weights]:
    numbers = [weights.origin.get("layer") for weights in layers]
    if not layers or None in numbers or len(set(numbers)) < len(numbers):
        raise InputError(
            f"several dictionaries can be exported together only if each is for another layer, but these are for "
            f"{numbers}. Export one run's folder at a time."
        )
    return sorted(layers, key=lambda weights: int(weights.origin["layer"]))


def _files(model: object, to: Tool) -> Files:
    model = list(model.runs) if isinstance(model, HasRuns) else model
    if isinstance(model, list | tuple):
        layers = _in_order_of_layer([_exportable(source, to) for source in model])
    else:
        layers = [_exportable(model, to)]
    if to == "circuit-tracer":
        return circuit_tracer.write(layers)
    tool = saelens if to == "saelens" else sparsify
    if not isinstance(model, list | tuple):
        return tool.write(layers[0])
    return {
        f"{tool.folder_name(weights)}/{name}": content
        for weights in layers
        for name, content in tool.write(weights).items()
    }


def export(model: object, out: Location, to: Tool, *, overwrite: bool = False, inputs: Inputs = ()) -> None:
    """Write a dictionary, a run's, or one for each layer (a sweep or a list), as a folder that another tool loads.

    No file of the `inputs`, the files and folders that the model came from, is replaced even with `overwrite`.
    """
    check_choice("to", to, get_args(Tool))
    files = _files(model, to)
    existing = _weight_files(Path(out)) if Path(out).is_dir() else []
    others = {file.relative_to(out).as_posix() for file in existing} - files.keys()
    if others:  # they would be loaded with the new ones, or be paired with the new configuration
        raise InputError(f"{Path(out, min(others))} exists, and would not be replaced. Choose another --out.")
    with claim_folder(out, inputs, overwrite=overwrite, names=files) as staging:
        for name, content in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
