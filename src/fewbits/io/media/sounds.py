"""WAV files, with their rate, depth and tags."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewbits.io.outputs import write_bytes
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory

WAV = ".wav"
# The type that holds each encoding's samples, and how many of its low bits are unused. Others decode to 16 bits.
ENCODINGS = {"PCM_U8": ("int16", 8), "PCM_24": ("int32", 8), "PCM_32": ("int32", 0)}
ENCODINGS |= {"FLOAT": ("float32", 0), "DOUBLE": ("float64", 0)}


@dataclass
class Sound:
    samples: np.ndarray  # (time, channels), in the file's own steps, with silence at 0
    rate: int
    format: str
    encoding: str
    tags: dict[str, str]


def read_sound(path: Path) -> Sound:
    import soundfile

    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            dtype, unused = ENCODINGS.get(file.subtype, ("int16", 0))
            require_memory(4 * file.frames * file.channels * np.dtype(dtype).itemsize, f"{path}'s samples")
            if not file.frames:
                raise InputError(f"{path} has no samples, or its header was never finished. Save it again.")
            samples = file.read(file.frames, dtype, always_2d=True)
            samples = samples >> unused if unused else samples
            tags = {name: text for name, text in file.copy_metadata().items() if text}  # empty ones cannot be written
            return Sound(samples, file.samplerate, file.format, file.subtype, tags)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} cannot be read as a WAV file ({error.error_string.rstrip('.')}).") from error


def write_sound(path: Path, sound: Sound) -> None:
    import soundfile

    samples, buffer = sound.samples, io.BytesIO()
    if unused := ENCODINGS.get(sound.encoding, ("int16", 0))[1]:
        limits = np.iinfo(samples.dtype)
        samples = samples.clip(limits.min >> unused, limits.max >> unused) << unused
    with soundfile.SoundFile(buffer, "w", sound.rate, samples.shape[1], sound.encoding, format=sound.format) as file:
        for name, text in sound.tags.items():
            setattr(file, name, text)
        file.write(samples)
    write_bytes(path, buffer.getvalue())
