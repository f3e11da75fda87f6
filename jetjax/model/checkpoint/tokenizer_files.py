"""Combines the tokenizer files of an adapter with those of its base model."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jetjax.model.checkpoint.files import TEMPLATE_FILE, TOKENIZER_FILES, read_json, write_json

_SETTINGS_FILE, _SPECIAL_FILE = "tokenizer_config.json", "special_tokens_map.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


@contextlib.contextmanager
def tokenizer_folder(folders: Sequence[Path]) -> Iterator[Path]:
    """Yields a folder with the tokenizer of a model, or of an adapter followed by its base.

    An adapter often ships only a chat template or special tokens, which then replace the base's.
    """
    own, base = folders[0], folders[-1]
    has_vocabulary = any((own / name).exists() for name in _VOCABULARIES)
    if own == base or (has_vocabulary and _has_template(own)) or not _files_in(own):
        yield own if has_vocabulary else base
        return
    with tempfile.TemporaryDirectory() as name:
        combined, settings, special = Path(name), dict[str, Any](), dict[str, Any]()
        for folder in [own] if has_vocabulary else [base, own]:
            for path in _files_in(folder):
                shutil.copyfile(path, combined / path.name)
            settings |= (given := _read(folder, _SETTINGS_FILE))
            special = {role: token for role, token in special.items() if role not in given}
            special |= _read(folder, _SPECIAL_FILE)
        write_json(combined / _SPECIAL_FILE, special)
        author = own if _has_template(own) else base
        (combined / TEMPLATE_FILE).unlink(missing_ok=True)
        if (author / TEMPLATE_FILE).exists():
            shutil.copyfile(author / TEMPLATE_FILE, combined / TEMPLATE_FILE)
        settings["chat_template"] = _read(author, _SETTINGS_FILE).get("chat_template")
        write_json(combined / _SETTINGS_FILE, settings)
        yield combined


def _files_in(folder: Path) -> list[Path]:
    return [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()]


def _read(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _has_template(folder: Path) -> bool:
    in_settings = _read(folder, _SETTINGS_FILE).get("chat_template")
    return (folder / TEMPLATE_FILE).exists() or bool(in_settings)
